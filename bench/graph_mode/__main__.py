import sys

from bench.graph_mode.cli import main

sys.exit(main())
