"""The headers that kernels can include on every backend."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.options import Options
from hsastream.errors import CompileError

COMMON = Path(__file__).parent / "include"

_LIBRARIES = ("cub", "cupy", "hipcub", "thrust")  # the folders of our stand-ins
_LACKS_STANDARD_NAME = re.compile(r"error\b.*\b(std|initializer_list|is_\w+|enable_if\w*)\b")


@cache
def read_headers(folder: Path = COMMON) -> Mapping[str, str]:
    """The text of each file below the folder, by the name that `#include` gives it."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_text(encoding="utf-8") for path in paths}


def real_headers(options: Options) -> dict[str, str]:
    """*Blocking.* Texts that replace our stand-ins for the libraries in the user's folders."""
    folders = [Path(f) for kind in ("-I", "-isystem") for k, f in options.folders if k == kind]
    ours = [name for name in read_headers() if name.partition("/")[0] in _LIBRARIES]
    return {
        name: f'#include "{(folder / name).absolute()}"\n'
        for name in ours
        for folder in reversed(folders)
        if os.path.isfile(folder / name)  # noqa: PTH113, as a folder may be closed to us
    }


def compile_with_implicit(compiler: Compiler, source: str, options: Sequence[str]) -> Image:
    """*Blocking.* Under nvcc, every source sees the traits and more of the C++ library.

    Here they come only if the compiler misses one: they are slow, and a source may have its own.
    """
    try:
        return compiler.compile(source, options)
    except CompileError as error:
        if not _LACKS_STANDARD_NAME.search(str(error)):
            raise
    return compiler.compile(source, ["-include", "hs_implicit.h", *options])
