import sys

from bench.offload.cli import main

sys.exit(main())
