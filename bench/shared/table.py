"""A comparison as a text table."""

from bench.shared.comparison import Comparison, RowResult
from compiled_optim.measure.table import align, format_ms, format_quartiles

LEGEND = """\
step ms     median, then the lower and upper quartile, of interleaved steps
GB/s        the bytes a step must move over its median time; sets that fit in cache can pass 100%
first call  building, compiling and one step, in a fresh process with empty caches
peak        memory that a step takes on top of weights, gradients and state, and its share of them
error       the worst tensor's relative error, in its update or state, against the reference"""


def format_table(comparison: Comparison, bandwidth: float) -> str:
    case = comparison.case
    title = (
        f"{case}, target {case.target}: {len(case.shapes):,} tensors, {case.elements:,} elements, "
        f"{len(comparison.rows[0].timing.samples_s)} rounds"
    )
    header = ["", "step ms", "quartiles", f"vs {comparison.baseline}", "GB/s", "of max"]
    header += ["first call s", "peak MiB", "share", "error"]
    return f"{title}\n{align([header, *(_cells(row, bandwidth) for row in comparison.rows)])}"


def _cells(row: RowResult, bandwidth: float) -> list[str]:
    timing, cold = row.timing, row.cold_start
    return [
        row.label,
        format_ms(timing.median_s),
        format_quartiles(timing),
        f"{row.speedup:.2f}x",
        f"{row.bytes_per_s / 1e9:.1f}",
        f"{row.bytes_per_s / bandwidth:.0%}",
        "-" if cold is None else f"{cold.first_call_s:.2f}",
        "-" if cold is None or cold.step_peak_bytes is None else f"{cold.step_peak_bytes / 2**20:.1f}",
        "-" if row.step_peak_percent is None else f"{row.step_peak_percent:.1f}%",
        f"{row.relative_error:.0e}",
    ]
