"""Results as JSON."""

import json
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any


def write_report(path: Path, **sections: object) -> None:
    path.write_text(json.dumps(sections, indent=2, default=_plain) + "\n")


def _plain(value: Any) -> object:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)
