"""The compile cache.

An entry also holds a hash of the files that the compiler says it included, such as the system's.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hsastream.compiler.advice import explain
from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.headers import compile_with_implicit
from hsastream.compiler.includes import Untraceable, reachable_headers
from hsastream.errors import CompileError
from hsastream.log import logger
from hsastream.store import KERNELS, key_of

# The modules beside this one whose text is part of each compiler's identity.
SHARED_LOGIC = ("diagnostics", "headers", "offsets", "options", "probe", "rtc", "scopes")

_FORMAT = 3  # of an entry, so that releases can share a folder


def _key(compiler: Compiler, source: str, options: Sequence[str]) -> str | None:
    try:
        headers = reachable_headers(source, options)
    except Untraceable:
        return None
    return key_of(_FORMAT, compiler.identity, source, list(options), list(headers.items()))


def _digest(files: Sequence[str]) -> bytes:
    each = (hashlib.sha256(Path(name).read_bytes()).digest() for name in files)
    return hashlib.sha256(b"".join(each)).digest()


def _read(key: str) -> Image | None:
    if (entry := KERNELS.get(key)) is None:
        return None
    code, probes, includes, digest, log = entry
    names = [os.fsdecode(name) for name in includes]
    try:
        if _digest(names) != digest:
            return None
    except OSError:
        return None
    return Image(code, probes, names, log, key_of(key, digest))


def _write(key: str, image: Image, started: float) -> Image:
    digest, now = _digest(image.includes), time.time()
    if any(started < Path(name).stat().st_ctime <= now for name in image.includes):
        return image
    includes = [os.fsencode(name) for name in image.includes]
    KERNELS.put(key, [image.code, dict(image.probes), includes, digest, image.log])
    return replace(image, inputs=key_of(key, digest))


def compile_cached(compiler: Compiler, source: str, options: Sequence[str]) -> Image:
    """Blocking."""
    if re.search("[\0\ud800-\udfff]", source):
        raise CompileError("the source is not text: it holds a NUL or a lone surrogate")
    key = _key(compiler, source, options)
    if key is not None and (image := _read(key)):
        logger().debug("compiled", cached=True)
        return image
    started = time.time()
    try:
        image = compile_with_implicit(compiler, source, options)
    except CompileError as error:
        raise CompileError(explain(str(error), source)) from error.__cause__
    logger().debug("compiled", cached=False)
    # A header that was edited during the compile may or may not be in the result.
    if key is not None and key == _key(compiler, source, options):
        with contextlib.suppress(OSError):  # or was removed
            return _write(key, image, started)
    return image
