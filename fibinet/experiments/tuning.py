"""`fibinet tune`: an Optuna search that minimizes validation log loss. It reads no test rows."""

import logging
import sys
from dataclasses import replace
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState
from ruamel.yaml import YAML

from fibinet.config.loading import edit_yaml
from fibinet.config.params import ModelConfig
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.filesystem import remove_path
from fibinet.hashing import compute_fingerprint, hash_code
from fibinet.project import Project
from fibinet.training.runner import fit_model

logger = logging.getLogger(__name__)

_TRAINING_RANGES = {
    "learning_rate": (1e-4, 5e-3),
    "table_learning_rate": (3e-3, 0.2),
    "vector_l2": (1.0, 1000.0),
    "linear_l2": (0.3, 100.0),
    "id_dropout": (0.2, 30.0),
}
_MODEL_CHOICES: dict[str, list[Any]] = {"dim": [4, 8, 10, 16, 32], "dropout": [0.0, 0.1, 0.25, 0.5]}


def tune_model(project: Project, name: str, trial_count: int, write: bool) -> None:
    """Search a model's settings, and print the best as YAML.

    Args:
        project: Provides the dataset and the model's current config, which is the first trial.
        name: A candidate model.
        trial_count: The number of trials, including those of earlier calls.
        write: Whether to write the best settings to `params.yaml`.
    """
    config, dataset = project.params.get_model(name), EncodedDataset(project.dataset_directory)
    study = _open_study(project, name, config, dataset)

    def run_trial(trial: optuna.Trial) -> float:
        number = len(_list_finished_trials(study)) + 1
        trial_config = _sample_config(config, trial) if number > 1 else config
        try:
            curve = fit_model(name, trial_config, dataset, project.resources).curve
        except FibinetError as error:
            if number == 1:
                raise
            logger.info("Trial %d of %d: %s", number, trial_count, error)
            raise optuna.TrialPruned from error
        loss = min(point.validation_loss for point in curve)
        logger.info("Trial %d of %d: validation log loss %.5f", number, trial_count, loss)
        return loss

    study.optimize(run_trial, max(0, trial_count - len(_list_finished_trials(study))))
    best, baseline = study.best_trial, _list_finished_trials(study)[0]
    if not best.params:
        logger.info("No trial beat the current settings' log loss of %.5f.", baseline.value)
        return
    settings = {key: value for key, value in best.params.items() if key in _MODEL_CHOICES}
    training = {key: _round_value(v) for key, v in best.params.items() if key in _TRAINING_RANGES}
    logger.info("Validation log loss fell from %.5f to %.5f with:", baseline.value, best.value)
    YAML().dump({"models": {name: settings | {"training": training}}}, sys.stdout)
    if not write:
        logger.info("Add --write to put these settings into params.yaml.")
        return
    with edit_yaml(project.params_path) as params:
        entry = dict(params["models"][name] or {})
        entry |= settings | {"training": dict(entry.get("training") or {}) | training}
        params["models"][name] = entry
    logger.info("Wrote these settings to params.yaml.")


def _open_study(
    project: Project, name: str, config: ModelConfig, dataset: EncodedDataset
) -> optuna.Study:
    key = compute_fingerprint([config.to_dict(), dataset.metadata.checksum, hash_code("model")])
    journal_path = project.tuning_directory / f"{name}-{key}.log"
    journal_path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(journal_path.with_suffix(".log.lock"))  # A killed process leaves it behind.
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = JournalStorage(JournalFileBackend(str(journal_path)))
    study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
    study.sampler = optuna.samplers.TPESampler(seed=config.training.seed + len(study.trials))
    return study


def _list_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])


def _sample_config(config: ModelConfig, trial: optuna.Trial) -> ModelConfig:
    training: dict[str, Any] = {
        name: _round_value(trial.suggest_float(name, low, high, log=True))
        for name, (low, high) in _TRAINING_RANGES.items()
    }
    settings = {
        name: trial.suggest_categorical(name, choices)
        for name, choices in _MODEL_CHOICES.items()
        if hasattr(config.settings, name)
    }
    return replace(
        config,
        settings=replace(config.settings, **settings),
        training=replace(config.training, **training),
    )


def _round_value(value: float) -> float:
    return float(f"{value:.3g}")
