"""Only `compiled_optim/_torch/` may use what torch keeps private, or ask for torch's version."""

import ast
import re

import pytest
import torch

from tests.support.documented import ROOT

# `torch._foreach_*` is documented, and the names of ATen's ops are not Python's to judge.
PRIVATE_PATH = re.compile(r"torch(?!\.ops\.|\._foreach_)(\.\w+)*\.(_(?!_)|experimental\b)")
SAMPLES = (torch.Tensor, torch.optim.SGD([torch.zeros(1)]), torch.ops.aten.add, torch.ops.aten.add.Tensor)
PRIVATE_MEMBERS = {name for sample in SAMPLES for name in dir(sample) if re.match("_[a-z]", name)}
PRIVATE_MEMBERS |= {"_local_tensor", "_opt_called", "_wrapped_by_lr_sched"}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from filter(PRIVATE_PATH.match, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            yield from filter(PRIVATE_PATH.match, (f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            is_exempt = re.match(r"(torch\.ops\.)?aten\.|self\.\w+$", text)
            if PRIVATE_PATH.match(text) or (node.attr in PRIVATE_MEMBERS and not is_exempt):
                yield text
        elif isinstance(node, ast.Compare) and "torch.__version__" in (text := ast.unparse(node)):
            yield text


def test_the_library_leaves_private_apis_to_one_package():
    files = {path.resolve() for home in ("compiled_optim", "passes") for path in (ROOT / home).rglob("*.py")}
    uses = {path: list(private_uses(path.read_text())) for path in files}
    assert any(found for path, found in uses.items() if path.parent.name == "_torch")
    assert {path: found for path, found in uses.items() if found and path.parent.name != "_torch"} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch import _prims_common",
        "from torch.utils._pytree import tree_map",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "torch._C._has_storage(x)",
        "param._version",
        "optimizer._optimizer_step_pre_hooks",
        "node.target._schema",
        "torch.__version__ >= '2.9'",
    ],
)
def test_a_private_use_is_found(line):
    assert list(private_uses(line))


@pytest.mark.parametrize("line", ["torch._foreach_add_(a, 1)", "torch.ops.aten._to_copy", "torch.__file__"])
def test_a_public_use_is_left_alone(line):
    assert not list(private_uses(line))
