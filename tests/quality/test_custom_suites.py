"""A project's own suites run on every row."""

import great_expectations as gx
import pytest
import support
from quality_support import (
    INDEX,
    change_day,
    create_project,
    expect_at_most,
    get_reasons,
    replace_where,
    simulate_files,
    validate,
    write_suite,
)

from fibinet.errors import FibinetError


def create_project_with_price(directory, day, price, day_count=3):
    outlier = change_day(day, replace_where(INDEX == 1498, "price", price))
    return create_project(directory, simulate_files(day_count) | outlier)


def test_a_critical_failure_quarantines_an_old_day_and_names_the_line(tmp_path):
    project = create_project_with_price(tmp_path, 1, 1234.5)
    write_suite(project, expect_at_most("price", description="Prices"), expect_at_most("click"))
    verdict = validate(project)
    assert not verdict.blocking
    assert get_reasons(verdict) == {
        ("day", "2025-03-02"): "2025-03-02: Prices: 1 of 1,500 rows fail."
    }
    assert "<td>day1.csv</td><td>1,500</td>" in project.quality_report_path.read_text()


def test_a_warning_neither_blocks_nor_quarantines(tmp_path):
    project = create_project_with_price(tmp_path, 0, 1234.5, day_count=1)
    write_suite(project, expect_at_most("price", severity="warning"))
    verdict = validate(project)
    assert (verdict.blocking, verdict.quarantined, len(verdict.warnings)) == ([], [], 1)


def test_an_infinite_value_fails_like_any_other(tmp_path):
    project = create_project_with_price(tmp_path, 0, float("inf"), day_count=1)
    mean_check = expect_at_most("price") | {"type": "expect_column_mean_to_be_between"}
    write_suite(project, expect_at_most("price"), mean_check)
    assert "1 of 1,500 rows fail" in validate(project, render=True).blocking[0]


def test_a_check_that_raises_blocks_and_quarantines_nothing(tmp_path):
    project = create_project(tmp_path, simulate_files(1))
    write_suite(project, expect_at_most("prize", severity="warning"))
    verdict = validate(project)
    assert "could not run" in verdict.blocking[0]
    assert not verdict.quarantined


def test_an_unknown_expectation_is_named(tmp_path):
    project = create_project(tmp_path, simulate_files(1))
    write_suite(project, {"type": "expect_unknown", "kwargs": {}})
    with pytest.raises(FibinetError, match=r"custom\.json.*expect_unknown"):
        support.run_stages(project, "ingest", "validate")


def test_a_suite_from_the_gx_api_runs_with_scipy(tmp_path):
    project = create_project(tmp_path, simulate_files(1))
    check = gx.expectations.ExpectColumnKLDivergenceToBeLessThan(
        column="device",
        partition_object={"values": ["phone", "desktop"], "weights": [0.1, 0.9]},
        threshold=0.1,
    )
    context = gx.get_context(context_root_dir=project.expectations_directory)
    context.suites.add(gx.ExpectationSuite("devices", expectations=[check]))
    assert "the observed value is 1." in validate(project).blocking[0]
