"""Which files a source includes: as the compiler lists them, and as its text suggests."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hsastream.compiler.options import FOLDER_OPTIONS, split

_PACKAGE = Path(__file__).parents[1]
_INCLUDE = re.compile(rb"(?:#\s*(?:include|include_next|import|embed)\b|__has_include\s*\()\s*(.*)")
_LITERAL = re.compile(rb'[<"]([^>"\0]+)[>"]')
_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
# These can add to the search in ways that we do not follow.
_OPAQUE = re.compile(
    r"@|-Wp,|-X(preprocessor|clang)|--?options-file|-optf|-iwith|--include|-include"
)


class Untraceable(Exception):
    """The source includes a file whose name or folder only the preprocessor knows."""


def _included(text: bytes) -> Iterator[str]:
    for found in _INCLUDE.finditer(re.sub(rb"\\\r?\n", b"", text)):
        if (literal := _LITERAL.match(found[1])) is None:
            raise Untraceable
        yield os.fsdecode(literal[1])


def reachable_headers(source: str, options: Sequence[str]) -> dict[Path, bytes]:
    """Every file that an include could mean, whichever conditionals hold and folder wins."""
    given = list(split(options))
    if any(value is None and _OPAQUE.match(name) for name, value in given):
        raise Untraceable
    folders = [*(value for name, value in given if value and name in FOLDER_OPTIONS), "."]
    folders += [part for name in _PATH_VARIABLES for part in os.environ.get(name, "").split(":")]
    wanted = [(".", name) for name in _included(source.encode())]
    wanted += [(".", value) for name, value in given if value and name in ("-include", "-imacros")]
    found: dict[Path, bytes] = {}
    while wanted:
        beside, name = wanted.pop()
        for folder in dict.fromkeys([beside, *folders]):
            path = Path(folder, name)
            with contextlib.suppress(OSError):
                if path.is_file() and (place := path.parent.resolve() / path.name) not in found:
                    text = found[place] = path.read_bytes()
                    wanted += [(str(path.parent), inner) for inner in _included(text)]
    return found


def listed_headers(rule: Path) -> tuple[str, ...]:
    """The files in the Make rule that `-MD` wrote, but for ours and those that have since gone."""
    try:
        text = os.fsdecode(rule.read_bytes()).replace("\\\n", " ")
    except FileNotFoundError:
        return ()
    words = re.findall(r"(?:\\.|\S)+", text)[1:]
    paths = (Path(re.sub(r"\\([ #])|\$(\$)", r"\1\2", word)).absolute() for word in words)
    kept = (path for path in paths if not path.is_relative_to(_PACKAGE) and path.is_file())
    return tuple(str(path) for path in kept if not path.is_relative_to(rule.parent))
