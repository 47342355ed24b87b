import argparse
import sys

from compiled_optim.doctor import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m compiled_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "doctor", help="print versions, and compare each target that works here with eager"
    )
    check.add_argument("--report", action="store_true", help="also check and time every route, as a table")
    sys.exit(doctor(parser.parse_args().report))
