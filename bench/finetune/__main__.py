import sys
from pathlib import Path

if not __package__:
    # Run by its path, Python puts this folder on `sys.path` and not the one that holds the package.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from bench.finetune.cli import main

sys.exit(main())
