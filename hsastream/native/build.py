"""Builds each folder of C beside this file into an extension: `cpu/` becomes `_cpu`.

A folder's `api.h` is what Python sees through cffi. Only `launch/` is written against CPython's own
limited API, as a call through cffi costs a tenth of a launch.

`python hsastream/native/build.py [PART...]` rebuilds in place, with warnings as errors. Like any
extension's build, it honours CFLAGS and LDFLAGS.
"""

import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from cffi import FFI
from setuptools import Distribution, Extension

NATIVE = Path("hsastream/native")
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden")


def _options(part: str, *flags: str) -> dict[str, Any]:
    if part == "cpu":  # checking an access takes calls between several files
        flags += ("-flto",)
    return {
        "sources": sorted(map(str, (NATIVE / part).glob("*.c"))),
        "depends": sorted(map(str, NATIVE.glob("*/*.h"))),
        "include_dirs": [str(NATIVE)],
        "define_macros": [("_GNU_SOURCE", "1")],
        "libraries": ["dl", "pthread"],
        "extra_compile_args": [*_FLAGS, *flags],
    }


def builder(part: str, *flags: str) -> FFI:
    declarations = (NATIVE / part / "api.h").read_text(encoding="utf-8")
    ffi = FFI()
    ffi.cdef(re.sub(r"^#(include|pragma).*", "", declarations, flags=re.MULTILINE))
    source = '#include "core/gil.h"' if part == "core" else f'#include "{part}/api.h"'
    ffi.set_source(f"hsastream.native._{part}", source, **_options(part, *flags))
    return ffi


core, cpu, cuda, hsa = (partial(builder, part) for part in ("core", "cpu", "cuda", "hsa"))


def launch(*flags: str) -> Extension:
    options = _options("launch", "-DPy_LIMITED_API=0x030B0000", "-flto", "-fno-plt", *flags)
    options["sources"].append(str(NATIVE / "core" / "ring.c"))
    return Extension("hsastream.native._launch", py_limited_api=True, **options)


def _compile(part: str, scratch: str) -> Path:
    if part != "launch":
        shutil.copytree(NATIVE, Path(scratch, NATIVE), ignore=shutil.ignore_patterns("*.so"))
        return Path(builder(part, "-Werror").compile(scratch, target=f"_{part}.abi3.so"))
    command = Distribution({"ext_modules": [launch("-Werror")]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = scratch
    command.ensure_finalized()
    command.run()
    return Path(command.get_outputs()[0])


def rebuild(part: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        built = _compile(part, scratch)
        # A rename leaves the old file to the processes that have it mapped.
        Path(shutil.copy(built, NATIVE / f"new{built.name}")).replace(NATIVE / built.name)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted({source.parent.name for source in NATIVE.glob("*/*.c")}):
        rebuild(name)
