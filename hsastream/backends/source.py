"""A source file, as a compiler gets it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from hsastream.errors import CompileError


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
    can_include = path.is_file() and not re.search('["\\\\\n\r\ud800-\udfff]', os.fspath(path))
    return SourceFile(text, f'#include "{path}"' if can_include else text, (f"-I{path.parent}",))
