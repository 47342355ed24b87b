"""Importing the package changes nothing in torch."""

import subprocess
import sys

import pytest

from tests.support.slow import slowly

# A fork finds which of torch's modules the package loads. What torch does on loading them is not counted.
PROGRAM = """
import importlib, multiprocessing, pickle, sys
import torch, torch._dynamo
from torch._dynamo.variables import TorchInGraphFunctionVariable

def report(pipe):
    import compiled_optim
    names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
    pipe.send((names, pickle.dumps(compiled_optim.AdamW([torch.zeros(1)]))))

ours, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=report, args=(theirs,)).start()
theirs.close()
names, pickled = ours.recv()
modules = list(map(importlib.import_module, names))

def attributes():
    found = {("handlers", key): own for key, own in TorchInGraphFunctionVariable._get_handlers().items()}
    for module in modules:
        for name, value in list(vars(module).items()):
            found[module.__name__, name] = value
            if issubclass(type(value), type):
                found.update({(value, key): own for key, own in vars(value).items()})
    found.update({("config", k): repr(v) for k, v in torch._dynamo.config.get_config_copy().items()})
    return found

def changed():
    now = attributes()
    same = lambda old, new: old is new or (type(old) is type(new) is str and old == new)
    # Our own ops are in our own namespace.
    return {key[1] for key in now if not same(before.get(key, now), now[key])} - {"compiled_optim"}

attributes()
before = attributes()
import compiled_optim as co
assert not changed(), changed()
exec(sys.argv[1])
assert "OptimizerVariable" in changed()
"""


@pytest.mark.parametrize(
    "first_use",
    [
        'torch.compile(lambda: None, backend="compiled_optim")',
        slowly("co.AdamW([torch.zeros(1)])"),
        slowly("co.compile_step(torch.optim.SGD([torch.zeros(1)]))"),
        slowly("pickle.loads(pickled)"),
    ],
)
def test_dynamo_is_corrected_on_first_use_and_not_on_import(first_use):
    done = subprocess.run([sys.executable, "-c", PROGRAM, first_use], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
