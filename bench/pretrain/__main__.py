import sys

from bench.pretrain.cli import main

sys.exit(main())
