import sys

from bench.baseline.cli import main

sys.exit(main())
