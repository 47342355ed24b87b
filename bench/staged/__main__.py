import sys

from bench.staged.cli import main

sys.exit(main())
