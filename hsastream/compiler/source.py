"""A source file, as a compiler gets it."""

import contextlib
import re
from codecs import BOM_UTF8
from pathlib import Path
from typing import NamedTuple

from hsastream.errors import CompileError

_UNQUOTABLE = re.compile(r'["\\\n\r\ud800-\udfff]')


class SourceFile(NamedTuple):
    text: str  # what it says, for our own reading
    unit: str  # what to compile
    options: tuple[str, ...]  # to follow the user's


def read_file(path: Path) -> SourceFile:
    """*Blocking.* The compiler opens the file itself, where `#include` can name it.

    So it gets the very bytes, looks beside them for headers first, and reports the file's name.
    """
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read {path}: {error}") from None
    if b"\0" in data:
        raise CompileError(f"{path} is not source text: it holds a NUL. Is it UTF-16, or a binary?")
    text = data.decode("utf-8-sig", errors="replace")
    # NVRTC refuses a file with a byte order mark.
    if path.is_file() and not _UNQUOTABLE.search(str(path)) and not data.startswith(BOM_UTF8):
        return SourceFile(text, f'#include "{path}"', ("-idirafter", str(path.parent)))
    unit = f'#line 1 "{_UNQUOTABLE.sub("_", str(path))}"\n{text}'
    return SourceFile(text, unit, ("-iquote", str(path.parent), "-idirafter", str(path.parent)))


def name_of(unit: str) -> str:
    """What errors call the source."""
    found = re.match(r'#(?:include|line 1) "(/.*)"', unit)
    return found[1] if found else "kernel.hip"


def full_text(unit: str) -> str:
    """*Blocking.* With the text of the file that it stands for, for guesses about the source."""
    with contextlib.suppress(OSError):
        if unit.startswith('#include "/') and (path := Path(name_of(unit))).is_file():
            return path.read_text("latin-1") + unit
    return unit
