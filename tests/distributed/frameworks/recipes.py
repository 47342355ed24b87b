"""The tests build their optimizers with the manual's own recipes."""

import functools
import sys
import types

from tests.support.documented import FRAMEWORK_PAGE, examples


@functools.cache
def recipe(package):
    """The manual's first example that imports `package`, as a module."""
    source = next(example for example in examples(FRAMEWORK_PAGE) if package in example)
    # Dataclasses look their module up by name.
    module = sys.modules[f"{package}_recipe"] = types.ModuleType(f"{package}_recipe")
    exec(compile(source, FRAMEWORK_PAGE, "exec"), vars(module))
    return module
