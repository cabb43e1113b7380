"""`fibinet study`: trains each variant with several seeds, and writes a table and a plot."""

import logging
from dataclasses import asdict, fields, replace
from statistics import mean, stdev
from typing import Any

from fibinet import metrics
from fibinet.config.params import ModelConfig
from fibinet.console import format_table
from fibinet.dataset.build import build_dataset
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError, suggest_choice
from fibinet.experiments.catalog import PROTOCOLS, STUDIES, Protocol
from fibinet.filesystem import read_json, write_json
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.model.settings import ARCHITECTURES
from fibinet.project import Project
from fibinet.reporting import plots, write_page
from fibinet.training.runner import fit_model

logger = logging.getLogger(__name__)

# Each reported metric's column title and number format.
_COLUMNS = {
    "validation_auc": ("validation AUC", ".4f"),
    "auc": ("test AUC", ".4f"),
    "log_loss": ("test log loss", ".4f"),
    "dense_parameters": ("parameters outside the embeddings", ",.0f"),
    "train_rows_per_s": ("train rows/s", ",.0f"),
}

Summary = dict[str, float]
"""A metric's `mean` over the seeds, and its standard deviation as `spread`."""


def run_study(project: Project, name: str, seed_count: int, protocol_name: str | None) -> None:
    """Run a study. Finished training runs are cached, so an interrupted study resumes.

    Args:
        project: Provides the dataset and the base model config.
        name: A key of `STUDIES`.
        seed_count: How many seeds each variant is trained with.
        protocol_name: A key of `PROTOCOLS`, to use a paper's split and settings.
    """
    if name not in STUDIES:
        raise FibinetError(f'"{name}" is not a study. {suggest_choice(name, STUDIES)}')
    dataset, protocol = EncodedDataset(project.dataset_directory), Protocol({}, {}, {})
    if protocol_name:
        if protocol_name not in PROTOCOLS:
            suggestion = suggest_choice(protocol_name, PROTOCOLS)
            raise FibinetError(f'"{protocol_name}" is not a protocol. {suggestion}')
        protocol = PROTOCOLS[protocol_name]
        dataset_config = replace(project.params.dataset, **protocol.dataset)
        dataset = build_dataset(project, dataset_config, project.studies_directory / protocol_name)

    results = {}
    for variant, overrides in STUDIES[name].variants.items():
        config = _create_variant_config(project, protocol, overrides)
        seeds = range(config.training.seed, config.training.seed + seed_count)
        runs = [_train_variant(project, dataset, variant, config, seed) for seed in seeds]
        results[variant] = {key: _summarize_values([run[key] for run in runs]) for key in _COLUMNS}

    header = ["variant", *(title for title, _ in _COLUMNS.values())]
    rows = [
        [variant, *(_format_summary(result[key], spec) for key, (_, spec) in _COLUMNS.items())]
        for variant, result in results.items()
    ]
    aucs = {
        key: (result["auc"]["mean"], result["auc"]["spread"]) for key, result in results.items()
    }
    path = project.study_reports_directory / "-".join(filter(None, [name, protocol_name]))
    write_json(path.with_suffix(".json"), {"seeds": seed_count, "variants": results})
    write_page(
        path.with_suffix(".html"),
        "study.html",
        name=name,
        question=STUDIES[name].question,
        seed_count=seed_count,
        dataset=dataset.metadata,
        header=header,
        rows=rows,
        plot=plots.plot_distributions(aucs, "Test AUC"),
    )
    print(format_table(header, rows))
    logger.info("See %s.html.", path.relative_to(project.root))


def _create_variant_config(
    project: Project, protocol: Protocol, overrides: dict[str, Any]
) -> ModelConfig:
    kind, params = overrides.get("kind", "fibinet"), project.params
    default = ModelConfig(kind, ARCHITECTURES[kind].settings(), params.training)
    base = next((config for config in params.models.values() if config.kind == kind), default)
    values = asdict(base.settings) | protocol.model | overrides
    if "depth" in values or "width" in values:
        hidden = values["hidden"] or (400,)
        values["hidden"] = (values.get("width", hidden[0]),) * values.get("depth", len(hidden))
    settings = replace(base.settings, **{f.name: values[f.name] for f in fields(base.settings)})
    return ModelConfig(kind, settings, replace(base.training, **protocol.training))


def _train_variant(
    project: Project, dataset: EncodedDataset, variant: str, config: ModelConfig, seed: int
) -> dict[str, float]:
    """Return one run's metrics, which are cached under a hash of all that they depend on."""
    config = replace(config, training=replace(config.training, seed=seed))
    key = compute_fingerprint([config.to_dict(), dataset.metadata.checksum, hash_code("model")])
    path = project.studies_directory / f"{key}.json"
    if not path.exists():
        result = fit_model(f"{variant}, seed {seed}", config, dataset, project.resources)
        validation, test = (
            metrics.compute_metrics(
                rows.labels, result.model.score(rows, result.hardware), rows.sample_weights
            )
            for rows in map(dataset.load_rows, ("validation", "test"))
        )
        other_metrics = {
            "validation_auc": validation["auc"],
            "dense_parameters": sum(p.numel() for p in result.model.list_dense_parameters()),
            "train_rows_per_s": result.rows_per_second,
        }
        write_json(path, test | other_metrics)
        logger.info("%s, seed %d: validation AUC %.4f", variant, seed, validation["auc"])
    return read_json(path)


def _summarize_values(values: list[float]) -> Summary:
    return {"mean": mean(values), "spread": stdev(values) if len(values) > 1 else 0.0}


def _format_summary(summary: Summary, spec: str) -> str:
    deviation = f" ± {summary['spread']:{spec}}" if summary["spread"] else ""
    return f"{summary['mean']:{spec}}{deviation}"
