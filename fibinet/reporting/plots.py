"""Plots as inline SVG. Their labels remain text, which Matplotlib escapes."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fibinet",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_WIDTH_INCHES = 5.4
_MAX_BARS, _MAX_LABEL_LENGTH = 60, 40
_DURATION_TICKS = {
    "1s": 1, "10s": 10, "1m": 60, "10m": 600, "1h": 3600, "6h": 21_600, "1d": 86_400, "7d": 604_800,
}  # fmt: skip


def plot_lines(
    series: Mapping[str, tuple[Any, Any]],
    x_label: str,
    y_label: str,
    diagonal: bool = False,
    order: Sequence[str] = (),
    from_zero: bool = False,
    references: Mapping[str, Sequence[float]] | None = None,
) -> Markup:
    """Plot one line per series.

    Args:
        series: The x and y values of each line, by name. The x values are numbers or strings.
        x_label: The title of the x axis.
        y_label: The title of the y axis.
        diagonal: Whether to draw the line y = x.
        order: Names in the order of their colors, for plots that share some of their lines.
        from_zero: Whether the y axis starts at 0.
        references: Grey reference lines, by name, each with one level per string x value.
    """
    references = references or {}
    with _create_axes(3.1) as (axes, svg):
        lines: list[Any] = []
        for name, points in series.items():
            color = f"C{[*order, *series].index(name) % 10}"
            lines += axes.plot(*points, ".-", linewidth=1.2, color=color)
        for levels, style in zip(references.values(), cycle(["--", ":"])):
            edges = np.arange(len(levels) + 1) - 0.5
            lines.append(axes.stairs(levels, edges, baseline=None, color="grey", linestyle=style))
        if diagonal:
            axes.axline((0, 0), slope=1, color="grey", linestyle=":", linewidth=1)
        if any(isinstance(x, str) for x_values, _ in series.values() for x in x_values[:1]):
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=True, min_n_ticks=1))
        if from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.set(xlabel=x_label, ylabel=y_label)
        if any(series):
            labels = map(_truncate_label, [*series, *references])
            axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return _to_markup(svg)


def plot_bars(values: Mapping[str, float], x_label: str) -> Markup:
    """Plot a horizontal bar for each of the first 60 values."""
    names = list(values)[:_MAX_BARS]
    with _create_axes(0.7 + 0.19 * len(names)) as (axes, svg):
        axes.barh(range(len(names)), [values[name] for name in names])
        _label_rows(axes, names, x_label)
    return _to_markup(svg)


def plot_distributions(values: Mapping[str, tuple[float, float]], x_label: str) -> Markup:
    """Plot a mean with a symmetric error bar for each name. Each value is (mean, error)."""
    with _create_axes(0.9 + 0.28 * len(values)) as (axes, svg):
        means, errors = zip(*values.values(), strict=True)
        axes.errorbar(means, range(len(values)), xerr=errors, fmt="o", capsize=3)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        _label_rows(axes, list(values), x_label)
    return _to_markup(svg)


def plot_delays(
    edges: Sequence[float], counts: Sequence[int], window_seconds: float, y_label: str
) -> Markup:
    """Plot a histogram of delays on a logarithmic axis, with a line at the end of the window.

    Args:
        edges: The boundaries of the bins, in seconds; one more than `counts`.
        counts: The number of delays in each bin.
        window_seconds: Where the line is drawn.
        y_label: The title of the y axis.
    """
    with _create_axes(3.1) as (axes, svg):
        axes.stairs(counts, edges, fill=True)
        axes.axvline(window_seconds, color="C3", linestyle="--", label="attribution window")
        axes.set(xscale="log", xlabel="delay", ylabel=y_label)
        limits = min(edges[0], window_seconds / 100), 3 * max(edges[-1], window_seconds)
        axes.set_xticks(list(_DURATION_TICKS.values()), _DURATION_TICKS)
        axes.set_xlim(limits)
        axes.minorticks_off()
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1))
    return _to_markup(svg)


def _label_rows(axes: Axes, names: list[str], x_label: str) -> None:
    axes.set_yticks(range(len(names)), map(_truncate_label, names))
    axes.set(xlabel=x_label, ylim=(max(1, len(names)) - 0.4, -0.6))
    axes.grid(False, axis="y")


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


@contextmanager
def _create_axes(height_inches: float) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yield axes to draw on, and the buffer that receives their SVG when the block ends."""
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text.
        figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
        yield figure.add_subplot(), svg
        empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=empty_metadata)


def _to_markup(svg: io.StringIO) -> Markup:
    text = svg.getvalue()
    return Markup(text[text.index("<svg") :])
