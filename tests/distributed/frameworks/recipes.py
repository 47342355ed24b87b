"""The tests build their optimizers with the manual's own recipes."""

import functools
import re
import sys
import types

from tests.support.documented import FRAMEWORK_PAGE, examples


@functools.cache
def recipe(package, page=FRAMEWORK_PAGE):
    """A page's first example that imports `package`, as a module."""
    source = next(example for example in examples(page) if package in example)
    # Dataclasses look their module up by name.
    name = re.sub(r"\W", "_", f"{package} in {page}")
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, page, "exec"), vars(module))
    return module
