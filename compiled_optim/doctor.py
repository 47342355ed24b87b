"""`python -m compiled_optim doctor`: which targets work on this machine, each compared with eager torch."""

import importlib.metadata
import math
import platform
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from compiled_optim._torch.features import FEATURES
from compiled_optim.frontends.compile_step import compile_step
from compiled_optim.measure import routes
from compiled_optim.step import native_scan
from compiled_optim.targets.base import FallbackWarning, is_disabled, is_mismatch, summary

_OPTIMIZERS: dict[str, dict[str, Any]] = {"AdamW": {"weight_decay": 0.1}, "SGD": {"momentum": 0.9}}
_SHAPES = [(33, 7)] * 9 + [(5,)]
_STEPS = 5
# Rounding reaches about 1e-6. The smallest term, the decay, moves a weight by about 1e-2.
_TOLERANCE = 1e-5


def doctor(report: bool = False) -> int:
    """Print the checks, and with `report` a table of all routes and of a training step.

    The exit status is 1 if a target is wrong, or if none could be checked.
    """
    print(f"python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("compiled_optim", "torch", "torch_npu", "triton", "triton-ascend"):
        print(f"{package} {_version(package)}")
    for feature in FEATURES:
        absent = f"missing, so {feature.without}; torch {feature.since} has it"
        print(f"{feature.name}: {'available' if feature.present else absent}")
    if is_disabled():
        print("COMPILED_OPTIM_DISABLE is set, so no target can be checked")
        return 1
    scan = native_scan.loading().result()
    print("native checks:", f"missing, so Python does them; {scan}" if isinstance(scan, str) else "available")
    outcomes = set()
    for target, device in _targets():
        outcome, detail = _check(target, device)
        outcomes.add(outcome)
        print(f"{target:<9}{device:<6}{outcome:<13}{detail}", flush=True)
    if report:
        outcomes |= _print_routes()
    return int("MISMATCH" in outcomes or "ok" not in outcomes)


def _print_routes() -> set[str]:
    """As a Markdown table. Returns the outcomes of the checks."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if accelerator is None else accelerator.type
    name = torch.get_device_module(device).get_device_name() if accelerator else platform.machine()
    elements = sum(map(math.prod, routes.SHAPES))
    print(f"\n{device} ({name}), {len(routes.SHAPES)} tensors, {elements:,} elements\n")
    print("|", " | ".join(routes.HEADER), "|\n" + "|---" * len(routes.HEADER) + "|")
    outcomes = set()
    for row in routes.report_rows(device):
        print("|", " | ".join(row), "|", flush=True)
        outcomes.add(row[routes.HEADER.index("check")].split()[0])
    return outcomes


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _targets() -> Iterator[tuple[str, str]]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    yield from (("cpu", "cpu"), ("inductor", "cpu"))
    if accelerator is not None:
        yield "inductor", accelerator.type
    yield "triton", accelerator.type if accelerator and accelerator.type in ("cuda", "npu") else "cpu"
    yield "ascend", "npu" if accelerator is not None and accelerator.type == "npu" else "cpu"


def _check(target: str, device: str) -> tuple[str, str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            errors = [_train(name, target, device) - _train(name, None, device) for name in _OPTIMIZERS]
        except Exception as error:
            return "MISMATCH" if is_mismatch(error) else "unavailable", summary(error)
    worst = torch.cat(errors).abs().max().item()
    notes = [warning.message for warning in caught if isinstance(warning.message, FallbackWarning)]
    # A CANN op that fails its first-use check is worked around, but it is still a mismatch.
    agrees = worst <= _TOLERANCE and not any(map(is_mismatch, notes))
    return "ok" if agrees else "MISMATCH", "; ".join(
        [f"largest difference from eager {worst:.1e}", *map(str, notes)]
    )


def _train(name: str, target: str | None, device: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in _SHAPES]
    optimizer = getattr(torch.optim, name)(params, foreach=False, **_OPTIMIZERS[name])
    if target is not None:
        compile_step(optimizer, target, strict=True)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device)
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params]).cpu()
