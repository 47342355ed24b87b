import argparse
import sys

from compiled_optim.doctor import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m compiled_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="print versions, and compare each target that works here with eager")
    parser.parse_args()
    sys.exit(doctor())
