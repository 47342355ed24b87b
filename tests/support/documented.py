"""The Python examples in the manual."""

import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# These need torchair, so they run with its cases.
ASCEND_PAGES = ["docs/ascend.md"]
RECIPE_PAGE = "docs/distributed.md"
# Examples that import one of these run in that framework's tests, which are built on them.
_FRAMEWORK = re.compile(r"^(import|from) (deepspeed|megatron|torchtitan)\b", re.MULTILINE)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page):
    """A page's examples run in order, and later ones may use earlier ones' names."""
    # A real module, since Dynamo looks a function's globals up by its module's name, and remembers it.
    name = re.sub(r"\W", "_", page)
    module = sys.modules[name] = types.ModuleType(name)
    for example in examples(page):
        if not _FRAMEWORK.search(example):
            exec(compile(example, page, "exec"), vars(module))
