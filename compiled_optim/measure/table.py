"""Figures as a text table."""

from compiled_optim.measure.timing import Timing


def align(cells: list[list[str]]) -> str:
    """Labels to the left and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) for label, *figures in cells
    )


def format_quartiles(timing: Timing) -> str:
    return f"{format_ms(timing.lower_quartile_s)}-{format_ms(timing.upper_quartile_s)}"


def format_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"
