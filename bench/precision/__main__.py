import sys

from bench.precision.cli import main

sys.exit(main())
