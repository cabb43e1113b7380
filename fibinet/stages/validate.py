"""The `validate` stage: check the ingested logs, and quarantine what is unusable."""

import logging
from collections import Counter
from collections.abc import Iterable

from fibinet import sql
from fibinet.console import format_count
from fibinet.errors import FibinetError
from fibinet.filesystem import remove_path, replace_atomically
from fibinet.ingestion.partitions import Partitions
from fibinet.ingestion.quarantine import (
    exclude_items,
    read_quarantine,
    record_validation,
    write_quarantine,
)
from fibinet.project import Project
from fibinet.quality.data_docs import write_data_docs
from fibinet.quality.findings import Finding, Severity
from fibinet.quality.report import write_report
from fibinet.quality.validation import Validation, validate_partitions
from fibinet.quality.verdict import QualityVerdict

logger = logging.getLogger(__name__)

_MAX_MESSAGES_PER_CHECK = 3
_MAX_PRINTED_ITEM_COUNT = 10


def validate_logs(project: Project) -> None:
    """Run the checks, and write the quarantine and the data-quality report.

    Raises:
        FibinetError: If the run must not continue. The online store is refreshed first.
    """
    partitions = Partitions.open(project.partitions_directory)
    known_items = {(item.kind, item.name) for item in read_quarantine(project)}
    remove_path(project.validation_path)
    with sql.share_database(project.resources):
        validation = validate_partitions(project, partitions)
    write_quarantine(project, validation.quarantined)
    verdict = _create_verdict(validation)
    with replace_atomically(project.quality_report_path.parent) as directory:
        report_path = directory / project.quality_report_path.name
        write_report(report_path, verdict.verdict, validation, partitions)
        write_data_docs(directory / "data-docs", validation.suite_results)
        verdict.save(directory / project.quality_verdict_path.name)

    new_items = [item for item in verdict.quarantined if (item.kind, item.name) not in known_items]
    for item in new_items[:_MAX_PRINTED_ITEM_COUNT]:
        logger.warning("Quarantined a %s. %s", item.kind, item.reason)
    for message in verdict.warnings:
        logger.warning("%s", message)
    report_name = project.quality_report_path.relative_to(project.root)
    if verdict.blocking:
        _refresh_online_features(project, exclude_items(partitions, verdict.quarantined))
        raise FibinetError(
            "\n".join([*verdict.blocking, f"Nothing was trained. See {report_name}."])
        )
    record_validation(project, partitions, verdict.quarantined)
    logger.info("%s See %s.", verdict.verdict, report_name)


def _create_verdict(validation: Validation) -> QualityVerdict:
    blocking = [item for item in validation.findings if item.severity == Severity.BLOCKING]
    warnings = [item for item in validation.findings if item.severity == Severity.WARNING]
    new_warnings = [finding for finding in warnings if finding.is_new]
    if blocking:
        failed_count = len({finding.check for finding in blocking})
        summary = f"Blocked: {format_count(failed_count, 'check')} failed, so nothing is trained"
    else:
        rows = format_count(validation.row_count, "row")
        summary = f"Passed: {validation.check_count} checks on {rows}"
    kind_counts = Counter(item.kind for item in validation.quarantined)
    if kind_counts:
        counts = ", ".join(format_count(count, kind) for kind, count in kind_counts.items())
        summary += f"; {counts} quarantined"
    if warnings:
        summary += f"; {format_count(len(warnings), 'warning')}, {len(new_warnings):,} new"
    return QualityVerdict(
        f"{summary}.",
        _list_messages(blocking),
        _list_messages(new_warnings),
        validation.quarantined,
    )


def _list_messages(findings: Iterable[Finding]) -> list[str]:
    """Return the first few messages of each check."""
    counts, messages = Counter[str](), []
    for finding in findings:
        counts[finding.check] += 1
        if counts[finding.check] <= _MAX_MESSAGES_PER_CHECK:
            messages.append(finding.message)
    return list(dict.fromkeys(messages))


def _refresh_online_features(project: Project, valid_partitions: Partitions) -> None:
    """Keep the champion's features fresh, although the later stages will not run."""
    schema = project.params.schema
    # Without a usable file, the refresh would delete a table's values from the store.
    if not all(valid_partitions.list_parts(table) for table in schema.tables):
        return
    from fibinet.stages.materialize import refresh_online_store

    try:
        refresh_online_store(project, validation_failed=True)
    except FibinetError as error:
        logger.warning("The online store was not refreshed: %s", error)
