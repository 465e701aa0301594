"""The `hsastream` command."""

import argparse
import sys
from collections.abc import Sequence

import trio

import hsastream as hs
from hsastream import backends
from hsastream.cli import demo, inspect


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _devices(_: argparse.Namespace) -> int:
    for found in map(backends.availability, backends.NAMES):
        for device in found.devices:
            print(f"{f'{device.backend}:{device.index}':8}{device.name} ({device.arch})")
        if found.reason is not None:
            print(f"{found.backend:8}unavailable: {found.reason}")
    return 0


def _demo(options: argparse.Namespace) -> int:
    return trio.run(demo.run, options.device, options.tiles, options.size, options.trace)


def _inspect(options: argparse.Namespace) -> int:
    return inspect.run(options.file, options.json)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hsastream", description=hs.__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    on_device = argparse.ArgumentParser(add_help=False)
    on_device.add_argument(
        "--device", help="hsa, cuda, cpu or hsa:1; by default, the best there is"
    )

    command = commands.add_parser("devices", help="list each backend, or why it is unavailable")
    command.set_defaults(run=_devices)

    command = commands.add_parser("demo", parents=[on_device], help="run an image pipeline")
    command.add_argument("--tiles", type=_positive, default=128, help="how many (%(default)s)")
    command.add_argument("--size", type=_positive, default=512, help="a tile's side (%(default)s)")
    command.add_argument("--trace", metavar="FILE", help="write a timeline for Perfetto")
    command.set_defaults(run=_demo)

    command = commands.add_parser("inspect", help="list the targets and kernels of an AMD binary")
    command.add_argument("file", metavar="FILE", help="a code object, a bundle or a HIP library")
    command.add_argument("--json", action="store_true", help="print every field, as JSON")
    command.set_defaults(run=_inspect)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.run(options)
    except (hs.Error, OSError) as error:
        print(f"hsastream: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
