"""The coefficients of each round of Muon's Newton-Schulz iteration."""

from typing import Any

# Polar Express (Amsel et al., 2025) for five rounds, with the 2% margin for rounding of dion and nanochat.
# They also divide the matrix by that margin, which here is a part of the first round.
_POLAR_EXPRESS = (
    (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    # Any further round is the classical one, to which Polar Express tends.
    (15 / 8, -10 / 8, 3 / 8),
)
NAMED = {"polar_express": _POLAR_EXPRESS}


def for_each_round(coefficients: Any, steps: int) -> tuple[float, ...]:
    """Flatten `ns_coefficients` (a name, one triple or a list of triples) into three numbers per round."""
    if isinstance(coefficients, str) and coefficients in NAMED:
        named = NAMED[coefficients]
        coefficients = [named[min(index, len(named) - 1)] for index in range(steps)]
    elif not isinstance(coefficients[0], (list, tuple)):
        coefficients = [coefficients] * steps
    if [numbers for numbers in coefficients if isinstance(numbers, str) or len(numbers) != 3]:
        raise ValueError(f"ns_coefficients must have 3 numbers for each round, or be one of {list(NAMED)}")
    return tuple([float(number) for numbers in coefficients for number in numbers])
