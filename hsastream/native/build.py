"""Builds each folder of C beside this file into an extension: `cpu/` becomes `_cpu`.

A folder's `api.h` is what Python sees. `python hsastream/native/build.py [PART...]` rebuilds in
place, with warnings as errors. Like any extension's build, it honours CFLAGS and LDFLAGS.
"""

import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from cffi import FFI

NATIVE = Path("hsastream/native")


def builder(part: str, *flags: str) -> FFI:
    folder = NATIVE / part
    declarations = (folder / "api.h").read_text(encoding="utf-8")
    ffi = FFI()
    ffi.cdef(re.sub(r"^#(include|pragma).*", "", declarations, flags=re.MULTILINE))
    ffi.set_source(
        f"hsastream.native._{part}",
        '#include "core/gil.h"' if part == "core" else f'#include "{part}/api.h"',
        sources=sorted(map(str, folder.glob("*.c"))),
        depends=sorted(map(str, NATIVE.glob("*/*.h"))),
        include_dirs=[str(NATIVE)],
        define_macros=[("_GNU_SOURCE", "1")],
        libraries=["dl", "pthread"],
        extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", *flags],
    )
    return ffi


core, cpu, cuda, hsa = (partial(builder, part) for part in ("core", "cpu", "cuda", "hsa"))


def rebuild(part: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(NATIVE, Path(scratch, NATIVE), ignore=shutil.ignore_patterns("*.so"))
        built = Path(builder(part, "-Werror").compile(scratch, target=f"_{part}.abi3.so"))
        # A rename leaves the old file to the processes that have it mapped.
        Path(shutil.copy(built, NATIVE / f"new{built.name}")).replace(NATIVE / built.name)


if __name__ == "__main__":
    for name in sys.argv[1:] or [api.parent.name for api in NATIVE.glob("*/api.h")]:
        rebuild(name)
