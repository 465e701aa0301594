"""Picks from the log of a compile that succeeded what is about the user's own code."""

import re
from collections.abc import Collection
from pathlib import Path

# GCC and clang write `file:line:column:`, and NVRTC `file(line):`.
_WARNING = re.compile(
    r"(?P<file>\S.*?)(:\d+(:\d+)?|\(\d+\)): (warning|remark)\b|\S+ ?: warning\b|ptxas "
)
_FRAMING = re.compile(
    r"(In file included| +) from |\S.*: +(In |At |(recursively )?required )|\d+ warnings? generated"
    r"|Remark: |\s*$"
)
_PACKAGE = re.escape(str(Path(__file__).parents[1]))
_OURS = re.compile(
    rf"{_PACKAGE}/|shields/|(.*/)?(main\.hip$|module\.cpp$|hiprtc_runtime\.h$|comgr-)"
)


def users_warnings(log: str, headers: Collection[str] = ()) -> str:
    """`headers` are the names of ours that the compiler had from memory."""
    lines, keeping = [], True
    for line in log.splitlines():
        if warning := _WARNING.match(line):
            file = warning["file"] or ""
            keeping = file not in headers and not _OURS.match(file)
        if keeping and (warning or not _FRAMING.match(line)):
            lines.append(line)
    return "\n".join(lines)
