import argparse
import sys

from compiled_optim.doctor import doctor
from compiled_optim.measure import command
from compiled_optim.targets.base import summary

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m compiled_optim")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "doctor", help="print versions, and compare each target that works here with eager"
    )
    check.add_argument("--report", action="store_true", help="also check and time every route, as a table")
    command.add_arguments(commands.add_parser("bench", help="time an optimizer's eager and compiled steps"))
    arguments = parser.parse_args()
    if arguments.command == "doctor":
        sys.exit(doctor(arguments.report))
    try:
        command.run(arguments)
    except Exception as error:  # A user's model or optimizer can raise anything.
        is_ours = isinstance(error, ValueError | TypeError | ImportError | MemoryError)
        parser.exit(2, f"{parser.prog} bench: error: {error if is_ours else summary(error)}\n")
