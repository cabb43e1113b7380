"""Public samples, as people published them. They are not copied into the repository."""

import polars as pl
import pytest
import support
from ruamel.yaml import YAML

from fibinet.config.schema import Schema
from fibinet.errors import FibinetError
from fibinet.ingestion.reader import Reader
from fibinet.scaffold.creation import read_preset_schema

pytestmark = support.requires_public_data
SAVED = support.PUBLIC_DATA / "as_saved"


def read_sample(path, create_reader=Reader.for_logs):
    preset = "avazu" if "avazu" in str(path) else "criteo"
    schema = Schema.from_dict(YAML().load(read_preset_schema(preset))["schema"])
    blocks = list(create_reader(schema).read(path, path.name))
    assert not any(len(block.rejected) for block in blocks)
    return pl.concat(block.rows for block in blocks).drop("_line")


@pytest.mark.parametrize(
    "name",
    [
        "criteo_float_ints_header.csv",
        "criteo_crlf_id_label.csv",
        "criteo_trailing_tabs_stripped.txt",
    ],
)
def test_a_resaved_file_has_the_values_of_the_original(name):
    saved = read_sample(SAVED / name)
    assert len(saved) >= 199
    assert saved.equals(
        read_sample(support.PUBLIC_DATA / "criteo" / "train.txt.gz").head(len(saved))
    )


@pytest.mark.parametrize(
    ("name", "header_line_count"), [("criteo_index_column.csv", 1), ("avazu_no_header.csv", 0)]
)
def test_every_line_is_read(name, header_line_count):
    assert (
        len(read_sample(SAVED / name))
        == len((SAVED / name).read_text().splitlines()) - header_line_count
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("criteo_unlabelled_with_id.csv", "no label column"),
        ("criteo_dummy_zero_labels.csv", "no clicks"),
        ("avazu_header_one_short_float_id.csv", "24 names, 25 fields"),
        ("avazu_hour_of_day_only.csv", r"missing columns .*%y%m%d%H"),
    ],
)
def test_an_unusable_file_is_refused_for_training(tmp_path, name, cause):
    with pytest.raises(FibinetError, match=cause):
        support.run_stages(
            support.create_test_project(tmp_path / "p", name.split("_")[0], SAVED / name)
        )


def test_files_without_real_labels_are_scored(tmp_path):
    project = support.run_stages(
        support.create_test_project(
            tmp_path / "p", "criteo", support.PUBLIC_DATA / "criteo", ["lr"]
        )
    )
    for name in ("criteo_unlabelled_with_id.csv", "criteo_dummy_zero_labels.csv"):
        scores = support.predict_probabilities(project, SAVED / name)
        assert len(scores) == len(read_sample(SAVED / name, Reader.for_requests)) > 100
        assert scores.std() > 0.01


@pytest.mark.parametrize(
    "relative_path",
    [
        "kuairand",
        "criteo_encoded",
        *(f"avazu/{p.name}" for p in support.PUBLIC_DATA.glob("avazu/*.gz")),
    ],
)
def test_untouched_data_is_never_blocked(tmp_path, relative_path):
    preset = relative_path.split("/")[0].split("_")[0]
    project = support.run_stages(
        support.create_test_project(tmp_path / "p", preset, support.PUBLIC_DATA / relative_path),
        "ingest",
        "validate",
    )
    assert support.read_report(project, "data-quality/verdict.json")["verdict"].startswith("Passed")
