"""Run a command on the virtual GPU."""

import argparse
import os
import sys
from pathlib import Path

from . import ARCHS, RigError, environment
from .topology import QUEUE_SLOTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.vgpu", description=__doc__)
    add = parser.add_argument
    add("--arch", choices=ARCHS, default="gfx942")
    add("--gpus", type=int, default=1, metavar="N")
    add("--small-bar", action="store_true", help="hide device memory from the host")
    add("--no-atomics", action="store_true", help="report a link without PCIe atomics")
    add("--queue-slots", type=int, default=QUEUE_SLOTS, metavar="N", help="num_cp_queues")
    add("--retire-only", action="store_true", help="complete dispatches without running them")
    add("--hdp-flush", action="store_true", help="require it for kernargs in device memory")
    add("--drop-interrupts", action="store_true", help="wake no host thread when work ends")
    add("--record", type=Path, metavar="FILE", help="append a line of JSON for each dispatch")
    add("--rocm", type=Path, metavar="PREFIX", help="default: $ROCM_PATH, else .rocm")
    add("command", nargs="+", metavar="COMMAND", help="put -- before it")
    options = vars(parser.parse_args())
    command = options.pop("command")
    try:
        variables = environment(**options)
    except (RigError, ValueError) as error:
        sys.exit(f"vgpu: {error}")
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        sys.exit(f"vgpu: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
