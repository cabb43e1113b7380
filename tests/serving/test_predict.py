import io
import shutil

import numpy as np
import onnxruntime
import polars as pl
import pytest
import support

from fibinet import metrics
from fibinet.artifacts.training_run import TrainingRun
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.evaluation import ensemble
from fibinet.registry.model_registry import Registry
from fibinet.scaffold.creation import DEFAULT_MODELS
from fibinet.serving.export import export_onnx
from fibinet.serving.predict import predict_file


def read_last_rows(project, row_count):
    return pl.read_csv(support.list_day_files(project)[-1], infer_schema=False).tail(row_count)


def test_rows_are_scored_in_order_with_the_features_of_their_time(finished, tmp_path):
    rows = pl.concat(pl.read_csv(path) for path in support.list_day_files(finished)[-2:])
    order = np.random.default_rng(0).permutation(len(rows))
    rows.drop("click")[order].write_csv(tmp_path / "rows.csv", separator=";")

    probabilities = support.predict_probabilities(finished, tmp_path / "rows.csv")

    run = TrainingRun.open(finished, "fm")
    logits = np.concatenate([run.load_logits("validation"), run.load_logits("test")])
    assert probabilities == pytest.approx(metrics.sigmoid(logits)[order], abs=1e-6)


def test_a_new_process_needs_only_the_registry_and_the_features(project):
    path = support.list_day_files(project)[-1]
    expected = support.predict_probabilities(project, path)
    for name in ("models", "dataset", "partitions"):
        shutil.rmtree(project.work_directory / name)

    output = support.run_command(project, "fibinet", "predict", path).stdout

    assert np.array_equal(pl.read_csv(io.StringIO(output))["probability"], expected)


def test_unseen_ids_are_scored_and_reported(finished, tmp_path, capsys):
    rows = read_last_rows(finished, 5).with_columns(user_id=pl.lit("unseen"))
    rows.write_csv(tmp_path / "rows.csv")

    probabilities = support.predict_probabilities(finished, tmp_path / "rows.csv")

    assert ((probabilities > 0) & (probabilities < 1)).all()
    assert "user_id 100.0%" in capsys.readouterr().err


def test_a_rejected_line_has_no_probability_and_fails_the_command(finished, tmp_path):
    rows = read_last_rows(finished, 3)
    rows.with_columns(rows["time"].scatter(1, "noon")).write_csv(tmp_path / "rows.csv")
    bundle, output = Registry.from_project(finished).load_champion(), io.BytesIO()

    with pytest.raises(FibinetError, match=r'rows\.csv, line 3: time is "noon"'):
        predict_file(finished, bundle, tmp_path / "rows.csv", output)

    results = pl.read_csv(output.getvalue())
    assert results["line"].to_list() == [2, 3, 4]
    assert results["probability"].is_null().to_list() == [False, True, False]


def test_onnx_runtime_gives_the_same_probabilities(project, tmp_path, monkeypatch):
    deep_names = ("fibinet", "fibinetpp", "deepfm", "xdeepfm")
    models = {name: {"hidden": [16, 8]} if name in deep_names else {} for name in DEFAULT_MODELS}
    for key, value in {"models": models, "training.epochs": 1, "comparison.blend": True}.items():
        project = support.set_param(project, key, value)
    monkeypatch.setattr(ensemble, "select_blend_weights", lambda *_: {"fm": 0.75, "lr": 0.25})
    support.run_stages(project, "train", "compare")
    rows = EncodedDataset(project.dataset_directory).load_rows("test")

    for name in [*DEFAULT_MODELS, "blend"]:
        run = TrainingRun.open(project, name)
        export_onnx(project, run.bundle, tmp_path / name)
        session = onnxruntime.InferenceSession(tmp_path / name / "model.onnx")
        for row_count in (1, 200):
            weights = rows.weights[:row_count].astype(np.float32)
            (actual,) = session.run(None, {"ids": rows.ids[:row_count], "weights": weights})
            expected = metrics.sigmoid(run.load_logits("test")[:row_count])
            assert actual == pytest.approx(expected, abs=1e-5), name
        assert (tmp_path / name / "encoder.parquet").exists()


def test_export_prints_a_single_line(finished, tmp_path):
    result = support.run_command(finished, "fibinet", "export", tmp_path / "lr", "--model", "lr")

    assert len(result.output.splitlines()) == 1
