"""The Python examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# These need torchair, so they run with its cases.
ASCEND_PAGES = ["docs/ascend.md"]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page):
    """A page's examples run in order, and later ones may use earlier ones' names."""
    scope = {"__name__": __name__}
    for example in examples(page):
        exec(compile(example, page, "exec"), scope)
    return scope
