"""The `hsastream` command."""

import argparse
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import trio

import hsastream as hs
from hsastream.bench.cluster.opening import CASE_TIMEOUT
from hsastream.bench.comparison import THRESHOLD
from hsastream.cli import bench, demo, devices, inspect
from hsastream.cli.selftest import command as selftest


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    if not (value := float(text)) >= 0:
        raise ValueError(text)
    return value


def _devices(options: argparse.Namespace) -> int:
    return devices.run(options.verbose)


def _demo(options: argparse.Namespace) -> int:
    return trio.run(demo.run, options.device, options.tiles, options.size, options.trace)


def _selftest(options: argparse.Namespace) -> int:
    return selftest.run(options.device, options.timeout, options.load)


def _inspect(options: argparse.Namespace) -> int:
    return inspect.run(options.file, options.json)


def _merge(options: argparse.Namespace) -> int:
    return bench.run_merge(options.reports, options.output)


def _compare(options: argparse.Namespace) -> int:
    return bench.run_compare(options.old, options.new, options.threshold / 100)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hsastream", description=hs.__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    on_device = argparse.ArgumentParser(add_help=False)
    on_device.add_argument(
        "--device", help="hsa, cuda, cpu or hsa:1; by default, the best there is"
    )
    saving = argparse.ArgumentParser(add_help=False)
    saving.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        default=[],
        help="save as .json, .csv, .png or .svg",
    )

    command = commands.add_parser("devices", help="list each backend, or why it is unavailable")
    command.add_argument("-v", "--verbose", action="store_true", help="add what a bug report needs")
    command.set_defaults(run=_devices)

    command = commands.add_parser("demo", parents=[on_device], help="run an image pipeline")
    command.add_argument("--tiles", type=_positive, default=128, help="how many (%(default)s)")
    command.add_argument("--size", type=_positive, default=512, help="a tile's side (%(default)s)")
    command.add_argument("--trace", metavar="FILE", help="write a timeline for Perfetto")
    command.set_defaults(run=_demo)

    command = commands.add_parser(
        "selftest", parents=[on_device], help="check a device, and print a report to paste"
    )
    command.add_argument(
        "--timeout",
        type=_positive,
        default=selftest.TIME_LIMIT,
        help="seconds for each check (%(default)g)",
    )
    command.add_argument(
        "--load",
        type=_amount,
        default=selftest.LOAD_SECONDS,
        help="seconds to look for stale data (%(default)g)",
    )
    command.set_defaults(run=_selftest)

    command = commands.add_parser("inspect", help="list the targets and kernels of an AMD binary")
    command.add_argument("file", metavar="FILE", help="a code object, a bundle or a HIP library")
    command.add_argument("--json", action="store_true", help="print every field, as JSON")
    command.set_defaults(run=_inspect)

    command = commands.add_parser(
        "bench", parents=[on_device, saving], help="time launches, waits and copies, or a sweep"
    )
    command.add_argument("file", nargs="?", type=Path, metavar="FILE.py", help="defines a sweep")
    command.add_argument(
        "--resume", type=Path, metavar="REPORT.json", help="finish it; save it there, if no -o"
    )
    command.add_argument("--timeout", type=_amount, default=math.inf, help="seconds for the sweep")
    command.add_argument(
        "--ray", nargs="?", const="", metavar="ADDRESS", help="sweep on that Ray, or a local one"
    )
    command.add_argument(
        "--case-timeout",
        type=_amount,
        help=f"with --ray, seconds after which a case has hung ({CASE_TIMEOUT:g})",
    )
    command.add_argument("--rounds", type=_positive, help=f"of each race ({bench.ROUNDS})")
    command.add_argument("--quick", action="store_true", help="only show that the races run")
    command.set_defaults(run=bench.run)

    command = commands.add_parser("compare", help="show what changed between two saved reports")
    command.add_argument("old", type=Path, metavar="OLD.json")
    command.add_argument("new", type=Path, metavar="NEW.json")
    command.add_argument(
        "--threshold", type=_amount, default=100 * THRESHOLD, help="percent (%(default)g)"
    )
    command.set_defaults(run=_compare)

    command = commands.add_parser("merge", parents=[saving], help="join saved reports into one")
    command.add_argument("reports", type=Path, nargs="+", metavar="REPORT.json")
    command.set_defaults(run=_merge)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a table has "µs", whatever the locale
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except (hs.Error, OSError) as error:
        print(f"hsastream: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
