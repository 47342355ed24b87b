"""AdamW on 16-bit weights through CANN's eager ApplyAdamWV2, which moves fewer bytes than a GE graph.

GE's op takes only fp32, so a graph casts every 16-bit operand in and out. The op knows nothing
of masters, so those are reconciled with their weights before it.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.optimizer import fused_adamw
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.whole_ops import reconciled
from compiled_optim.rules.adam import AdamRule
from compiled_optim.targets import eager
from compiled_optim.targets.ascend.device import on_device
from compiled_optim.targets.base import Bucket, TargetError, flat, warn_of_failed_check
from compiled_optim.targets.coefficients import upload
from compiled_optim.targets.trial import NPU_OUTLIERS, Trial

_HYPERPARAMETERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
# Scaled copies of gradients are made for this many elements at a time, or for one larger tensor.
_COPIED = 1 << 26


@functools.cache
def adamw_scalars(key: KernelKey) -> tuple[str, ...]:
    """The names of the key's scalars if its update is torch's AdamW, and nothing otherwise."""
    formula: Any = key.formula
    if not hasattr(formula, "spec"):  # A chain that was found in a graph, or a stage.
        return ()
    rule, storage = formula.spec.rule, formula.spec.storage
    is_plain = not (storage.stochastic or storage.scaled or storage.tracked)
    is_adamw = rule in [AdamRule(l2_decay=False, decoupled_weight_decay=decays) for decays in (True, False)]
    return formula.scalar_names if is_plain and is_adamw else ()


def suits(bucket: Bucket) -> bool:
    """Whether the op can run this bucket. That depends on no tensor's value, so all replicas agree."""
    key, names = bucket.key, adamw_scalars(bucket.key)
    if not names:
        return False
    weight, grad, *state = key.dtypes
    if weight.itemsize != 2 or grad != weight or "skip" in names:
        return False
    if state not in ([weight] * 2, [torch.float32] * 3):
        return False
    if "grad_factor" in names and weight == torch.float16:  # Unscaled, small gradients would be zero.
        return False
    # The op takes these as attributes, and would have to read them back.
    values = (scalars[names.index(name)] for scalars in bucket.scalar_sets for name in _HYPERPARAMETERS)
    return not any(isinstance(value, Tensor) for value in values) and _passes_check(key, bucket.device)


@dataclass(frozen=True)
class _Reconcile:
    def __call__(self, weight: Tensor, master: Tensor) -> None:
        master.copy_(reconciled(master, weight))

    def __str__(self) -> str:
        return "the comparison of masters"


def reconciling(bucket: Bucket) -> Bucket | None:
    """The work that must precede the op, if the bucket has masters."""
    weights, _, _, _, *masters = bucket.columns
    if not masters:
        return None
    key = KernelKey(_Reconcile(), 0, (bucket.key.dtypes[0], torch.float32), (1,))
    return Bucket(
        key, bucket.device, [weights, *masters], bucket.sizes, [()], [0] * len(weights), bucket.copied
    )


def prepare(bucket: Bucket) -> Callable[[], None]:
    names, columns = adamw_scalars(bucket.key), bucket.columns
    if not all(map(Tensor.is_contiguous, columns[0])):
        columns = [list(map(flat, column)) for column in columns]
    sets = [dict(zip(names, values, strict=True)) for values in bucket.scalar_sets]
    steps = _steps([scalars["steps_taken"] for scalars in sets], bucket.device)
    settings = [tuple([scalars[name] for name in _HYPERPARAMETERS]) for scalars in sets]
    factor = sets[0].get("grad_factor")
    calls: dict[tuple[Any, ...], list[int]] = {}
    for row, index in enumerate(bucket.set_of_row):
        calls.setdefault(settings[index], []).append(row)

    def update() -> None:
        for values, all_rows in calls.items():
            for rows in [all_rows] if factor is None else _limited(all_rows, bucket):
                weights, grads, first, second, *masters = [[c[row] for row in rows] for c in columns]
                if factor is not None:
                    grads = [grad * factor for grad in grads]
                fused_adamw(
                    (masters[0] if masters else weights, grads, first, second),
                    [steps[bucket.set_of_row[row]] for row in rows],
                    **dict(zip(_HYPERPARAMETERS, values, strict=True)),
                )
                if masters:
                    torch._foreach_copy_(weights, masters[0])

    def run() -> None:
        with on_device(bucket.device):
            update()

    return run


def _steps(taken: list[Any], device: torch.device) -> tuple[Tensor, ...]:
    if any(isinstance(count, Tensor) for count in taken):
        return (torch.stack([torch.as_tensor(count, device=device) for count in taken]).float() + 1).unbind()
    return upload(
        torch.tensor([count + 1 for count in taken], dtype=torch.float32, device="cpu"), device
    ).unbind()


def _limited(rows: list[int], bucket: Bucket) -> Iterator[list[int]]:
    start = elements = 0
    for end, row in enumerate(rows):
        if elements and elements + bucket.sizes[row] > _COPIED:
            yield rows[start:end]
            start, elements = end, 0
        elements += bucket.sizes[row]
    yield rows[start:]


def _passes_check(key: KernelKey, device: torch.device) -> bool:
    trial = Trial((prepare, key), device, "ApplyAdamWV2", NPU_OUTLIERS)
    is_new, names = trial.is_new, adamw_scalars(key)
    if is_new and "grad_factor" in names:  # With this factor, the scaled copy rounds nothing.
        key = replace(key, examples={**key.examples, names.index("grad_factor"): 0.25})
    try:
        trial.check(key, _bind_for_trial)
    except TargetError as error:
        if is_new:
            warn_of_failed_check(error, "A GE graph runs in place of CANN's eager op")
        return False
    return True


def _bind_for_trial(bucket: Bucket) -> Callable[[], None]:
    """Bind the op for its first-use check.

    Masters are reconciled eagerly, since that graph is checked apart.
    """
    masters, update = reconciling(bucket), prepare(bucket)

    def run() -> None:
        if masters:
            eager.prepare(masters).run()
        update()

    return run
