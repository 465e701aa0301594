"""Run a command with the fake driver as its cuda device."""

import argparse
import os
import sys

from .build import BuildError
from .launcher import environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fake_cuda", description=__doc__)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    command = parser.parse_args().command
    try:
        os.execvpe(command[0], command, environment())
    except BuildError as error:
        sys.exit(f"fake_cuda: {error}")
    except OSError as error:
        sys.exit(f"fake_cuda: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
