"""Comparisons as bar charts, one panel per case."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.shared.comparison import Comparison
from bench.shared.machine import Machine
from compiled_optim.measure.table import format_ms

_COLOURS = {**dict.fromkeys(("compiled", "ours-torch-compile", "backend"), "#1f6fb4"), "eager": "#9ec5e6"}
_PEER_COLOUR = "#b0b0b0"


def save_plot(comparisons: list[Comparison], machine: Machine, bandwidth: float, path: Path) -> None:
    columns = min(2, len(comparisons))
    lines = math.ceil(len(comparisons) / columns)
    panel_height = 1.2 + 0.35 * max(len(comparison.rows) for comparison in comparisons)
    figure = Figure(figsize=(7 * columns, 0.6 + panel_height * lines), layout="constrained")
    figure.suptitle(
        f"{machine}\nbars: median; whiskers: quartiles; dashes: memory time at {bandwidth / 1e9:.0f} GB/s",
        fontsize=10,
    )
    for position, comparison in enumerate(comparisons, start=1):
        _draw_panel(figure.add_subplot(lines, columns, position), comparison, bandwidth)
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Axes, comparison: Comparison, bandwidth: float) -> None:
    rows = comparison.rows
    timings = [row.timing for row in rows]
    bars = axes.barh(
        [row.label for row in rows],
        [1e3 * timing.median_s for timing in timings],
        xerr=[
            [1e3 * max(0, timing.median_s - timing.lower_quartile_s) for timing in timings],
            [1e3 * max(0, timing.upper_quartile_s - timing.median_s) for timing in timings],
        ],
        color=[_COLOURS.get(row.row, _PEER_COLOUR) for row in rows],
    )
    labels = [f"{format_ms(row.timing.median_s)} ms, {row.speedup:.2f}x" for row in rows]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1e3 * comparison.moved_bytes / bandwidth, color="black", linestyle="--", linewidth=0.8)
    axes.set_xlim(0, 1.35e3 * max(timing.upper_quartile_s for timing in timings))
    axes.invert_yaxis()
    axes.set_title(f"{comparison.case} (speed relative to {comparison.baseline})", fontsize=10)
    axes.set_xlabel("ms per step, lower is better")
    axes.spines[["top", "right"]].set_visible(False)
