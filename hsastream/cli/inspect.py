"""Prints what a binary holds, as tables or as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import hsastream as hs
from hsastream.cli import terminal
from hsastream.compiler.demangle import demangle, split_function

_RESOURCES = ("kernarg", "LDS", "stack", "group", "wave", "VGPR", "SGPR", "spills")


def run(path: str, as_json: bool) -> int:
    found = hs.inspect(path)
    if as_json:
        print(json.dumps([asdict(code) for code in found], indent=2))
        return 0
    console = terminal.console()
    for number, code in enumerate(found):
        if number:
            console.print()
        _print_code_object(console, code)
    return 0


def _text(value: object, style: str = "") -> Text:
    """A binary's names are neither markup nor commands to the terminal."""
    text = "-" if value is None else str(value)
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def _table(left: Sequence[str], headings: Sequence[str], rows: Iterable[Iterable[Text]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        words = heading in left
        table.add_column(
            heading, justify="left" if words else "right", overflow="fold", no_wrap=not words
        )
    for row in rows:
        table.add_row(*row)
    return table


def _print_code_object(console: Console, code: hs.CodeObjectInfo) -> None:
    count = f"{len(code.kernels)} kernel{'s' * (len(code.kernels) != 1)}"
    console.print(_text(f"{code.target}, code object V{code.version}, {count}", "bold"))
    if code.kernels:
        rows = (map(_text, _resources(kernel)) for kernel in code.kernels.values())
        console.print()
        console.print(_table(["kernel"], ["kernel", *_RESOURCES], rows))
    for kernel in code.kernels.values():
        console.print()
        _print_arguments(console, kernel)


def _resources(kernel: hs.KernelInfo) -> list[object]:
    required = kernel.reqd_workgroup_size
    spills = (kernel.vgpr_spill_count, kernel.sgpr_spill_count)
    return [
        split_function(kernel.name)[0],
        kernel.kernarg_segment_size,
        kernel.group_segment_fixed_size,
        f"{kernel.private_segment_fixed_size}{'+' if kernel.uses_dynamic_stack else ''}",
        "x".join(map(str, required)) if required else f"<={kernel.max_flat_workgroup_size}",
        kernel.wavefront_size,
        kernel.vgpr_count,
        kernel.sgpr_count,
        None if spills == (None, None) else sum(count or 0 for count in spills),
    ]


def _print_arguments(console: Console, kernel: hs.KernelInfo) -> None:
    if (spelled := demangle(kernel.name)) != kernel.name:
        console.print(_text(spelled, "bold"), soft_wrap=True)
    console.print(_text(kernel.name, "bold" if spelled == kernel.name else "dim"), soft_wrap=True)
    if not kernel.args:
        console.print("no arguments")
        return
    columns: dict[str, list[object]] = {
        "offset": [arg.offset for arg in kernel.args],
        "size": [arg.size for arg in kernel.args],
        "kind": [arg.value_kind for arg in kernel.args],
    }
    for heading, field in (("space", "address_space"), ("type", "type_name"), ("name", "name")):
        if any(getattr(arg, field) for arg in kernel.args):
            columns[heading] = [getattr(arg, field) or "" for arg in kernel.args]
    rows = (
        [_text(cell, "dim" if arg.hidden else "") for cell in cells]
        for arg, *cells in zip(kernel.args, *columns.values(), strict=True)
    )
    console.print(_table(["kind", "space", "type", "name"], list(columns), rows))
