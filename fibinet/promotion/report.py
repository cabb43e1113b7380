"""`reports/champions.html`: each decision, and the champion's metrics on each new day."""

from collections.abc import Sequence

from markupsafe import Markup

from fibinet.project import Project
from fibinet.registry.events import RegistryEvent
from fibinet.reporting import write_page


def write_champions_report(project: Project, events: Sequence[RegistryEvent]) -> None:
    """Write the page for the registry's history, `events`."""
    write_page(
        project.champions_report_path,
        "champions.html",
        events=events,
        training_days={e.subject: e.training_days for e in events if e.action != "rolled back"},
        plots=_plot_champion_metrics(events, project.params.promotion.calibration_margin),
    )


def _plot_champion_metrics(
    events: Sequence[RegistryEvent], calibration_margin: float
) -> list[Markup]:
    by_day = {e.champion_metrics["day"]: e.champion_metrics for e in events if e.champion_metrics}
    if not (days := sorted(by_day)):
        return []
    from fibinet.reporting.plots import plot_lines  # Matplotlib is slow to import.

    def plot_metric(metric: str, title: str, references: dict[str, list[float]]) -> Markup:
        series = {"champion": (days, [by_day[day][metric] for day in days])}
        return plot_lines(series, "Last test day", title, references=references)

    promotions = {event.subject: event.metrics for event in events if event.action == "promoted"}
    promotion_aucs = [promotions[by_day[day]["version"]]["auc"] for day in days]
    base_rate_losses = [by_day[day]["log_loss"] / by_day[day]["normalised_entropy"] for day in days]
    calibration_references = {
        f"+{calibration_margin:.0%}": [1 + calibration_margin] * len(days),
        "calibrated": [1.0] * len(days),
        f"-{calibration_margin:.0%}": [1 - calibration_margin] * len(days),
    }
    return [
        plot_metric("auc", "AUC", {"at promotion": promotion_aucs}),
        plot_metric("log_loss", "Log loss", {"base rate": base_rate_losses}),
        plot_metric("calibration", "Predicted ÷ observed clicks", calibration_references),
    ]
