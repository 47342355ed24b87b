"""`python -m compiled_optim bench`: `benchmark` for a model and an optimizer named on the command line."""

import argparse
import ast
import contextlib
import importlib.util
import math
import os
import pkgutil
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

from compiled_optim.measure.benchmark import benchmark
from compiled_optim.measure.memory import require_room
from compiled_optim.optim.muon import Muon
from compiled_optim.optim.muon_groups import muon_groups

MOST_TENSORS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--model", help="module:function or file.py:function; it returns a model or an optimizer"
    )
    source.add_argument(
        "--shapes", nargs="+", help="such as 768x768*12 for 12 matrices, and 768 for a vector"
    )
    parser.add_argument(
        "--optimizer", default="AdamW", help="one of our classes, or a path such as torch.optim.SGD"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="the optimizer's keywords")
    parser.add_argument("--device", help="where to move the model")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "float64"))
    parser.add_argument("--rounds", type=int, help="timed steps; by default, until ratios are known to 5%%")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.add_argument("--plot", type=Path, help="a file for a bar chart; needs matplotlib")


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"{path.parent} is not a folder")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{path} is a folder, or cannot be written")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("A plot needs matplotlib: pip install matplotlib")
    if arguments.device:
        torch.empty(0, device=arguments.device)  # It raises if there is no such device.
    result = benchmark(_optimizer(arguments), arguments.rounds)
    print(f"{result}\n\n{result.explanation}")
    if arguments.json:
        arguments.json.write_text(result.to_json(), encoding="utf-8")
    if arguments.plot:
        result.plot(arguments.plot)


def _optimizer(arguments: argparse.Namespace) -> Any:
    made = _load(arguments.model)() if arguments.model else torch.nn.ParameterList(_tensors(arguments.shapes))
    if isinstance(made, torch.optim.Optimizer):
        if arguments.set or arguments.device or arguments.dtype:
            raise ValueError(
                f"{arguments.model} returns an optimizer, so --set, --device and --dtype cannot apply"
            )
        return made
    if not isinstance(made, torch.nn.Module):
        raise ValueError(f"{arguments.model} must return a model or an optimizer, not {type(made).__name__}")
    made.to(device=arguments.device, dtype=arguments.dtype and getattr(torch, arguments.dtype))
    name = arguments.optimizer
    cls = (
        _load(name)
        if re.search("[.:]", name)
        else getattr(importlib.import_module("compiled_optim"), name, None)
    )
    if not callable(cls):
        raise ValueError(f"There is no optimizer {name!r}")
    is_muon = arguments.model and isinstance(cls, type) and issubclass(cls, Muon)
    return cls(muon_groups(made) if is_muon else made.parameters(), **dict(map(_keyword, arguments.set)))


def _load(name: str) -> Any:
    file, _, member = name.rpartition(":")
    if file.endswith(".py"):  # As when Python runs that file, it can import its neighbours.
        sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        return runpy.run_path(file)[member] if file.endswith(".py") else pkgutil.resolve_name(name)
    except (AttributeError, KeyError, OSError) as error:
        raise ValueError(f"Cannot load {name!r}: {error!r}") from error


def _tensors(texts: list[str]) -> list[torch.Tensor]:
    shapes = []
    for text in texts:
        if not (found := re.fullmatch(r"(\d{1,18}(?:x\d{1,18}){0,7})(?:\*(\d{1,18}))?", text)):
            raise ValueError(f"{text[:80]!r} is not a shape such as 768x768*12, with at most 8 dimensions")
        shapes.append((list(map(int, found[1].split("x"))), int(found[2] or 1)))
    if (count := sum(count for _, count in shapes)) > MOST_TENSORS:
        raise ValueError(f"--shapes asks for {count:,} tensors, and the limit is {MOST_TENSORS:,}")
    # They are made on the host, whatever the device.
    require_room(4 * sum(math.prod(shape) * count for shape, count in shapes), "cpu", "the weights")
    return [torch.randn(shape).mul_(0.02) for shape, count in shapes for _ in range(count)]


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE")
    with contextlib.suppress(ValueError, SyntaxError):  # A bare word is a string.
        return name, ast.literal_eval(value)
    return name, value
