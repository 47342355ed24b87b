"""One line per case: our compiled step against the fastest of torch's eager forms."""

from dataclasses import dataclass

from bench.shared.case import Case
from bench.shared.comparison import Comparison
from bench.shared.rows import ROWS
from compiled_optim.measure.table import align, format_ms

EAGER_FORMS = ("for-loop", "foreach", "fused")
# A fused kernel already runs at the speed of memory, so the aim is only to match it.
TARGET_WITH_FUSED = 0.97
TARGET_WITHOUT_FUSED = 3.0


@dataclass(frozen=True)
class Standing:
    case: Case
    ours_s: float
    fastest_form: str
    fastest_s: float
    speedup: float
    # None if one of torch's forms was left out, since that one may be the fastest.
    target: float | None
    bandwidth_share: float


def summarise(comparisons: list[Comparison], bandwidth: float) -> list[Standing]:
    standings = []
    for comparison in comparisons:
        case, medians = comparison.case, {row.row: row.timing.median_s for row in comparison.rows}
        forms = [name for name in EAGER_FORMS if ROWS[name].supports(case)]
        timed = [name for name in forms if name in medians]
        if "compiled" not in medians or not timed:
            continue
        ours, fastest = medians["compiled"], min(timed, key=medians.__getitem__)
        target = TARGET_WITH_FUSED if "fused" in forms else TARGET_WITHOUT_FUSED
        standings.append(
            Standing(
                case=case,
                ours_s=ours,
                fastest_form=fastest,
                fastest_s=medians[fastest],
                speedup=medians[fastest] / ours,
                target=target if timed == forms else None,
                bandwidth_share=comparison.moved_bytes / ours / bandwidth,
            )
        )
    return standings


def format_summary(standings: list[Standing]) -> str:
    header = ["Summary", "ours ms", "fastest eager", "its ms", "speed", "target", "of bandwidth"]
    return align([header, *map(_cells, standings)])


def _cells(standing: Standing) -> list[str]:
    target = standing.target
    return [
        str(standing.case),
        format_ms(standing.ours_s),
        standing.fastest_form,
        format_ms(standing.fastest_s),
        f"{standing.speedup:.2f}x",
        "-" if target is None else f"{target:g}x {'met' if standing.speedup >= target else 'missed'}",
        f"{standing.bandwidth_share:.0%}",
    ]
