"""The tests build their optimizers with the manual's own recipes."""

import functools
import re
import sys
import types

from tests.support.documented import RECIPE_PAGE, examples


@functools.cache
def recipe(word):
    """The one example that contains `word`, as a module."""
    (source,) = (example for example in examples(RECIPE_PAGE) if word in example)
    # Dataclasses look their module up by name.
    name = re.sub(r"\W", "_", f"{word} in {RECIPE_PAGE}")
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, RECIPE_PAGE, "exec"), vars(module))
    return module
