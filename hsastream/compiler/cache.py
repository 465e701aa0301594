"""The compile cache: private to its user, bounded, and safe to share between processes.

An entry is named by a hash of all that went into it, written whole by a rename, and checked against
its own hash when read. It also holds a hash of the files that the compiler says it included, such
as the system's. Whatever goes wrong with the cache costs only a compile.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgpack
import platformdirs

from hsastream.compiler.advice import explain
from hsastream.compiler.base import Compiler, Image
from hsastream.compiler.headers import compile_with_implicit
from hsastream.compiler.includes import Untraceable, reachable_headers
from hsastream.errors import CompileError
from hsastream.log import logger

MOST_BYTES = 512 << 20
# The modules beside this one whose text is part of each compiler's identity.
SHARED_LOGIC = ("diagnostics", "headers", "offsets", "options", "probe", "rtc", "scopes")

_FORMAT = 3  # of an entry, so that releases can share a folder
_ENTRY = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")


def _key(compiler: Compiler, source: str, options: Sequence[str]) -> str | None:
    try:
        headers = reachable_headers(source, options)
    except Untraceable:
        return None
    parts = (_FORMAT, compiler.identity, source, list(options), list(headers.items()))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _folder() -> Path | None:
    """None if it cannot be made, or if someone else could plant code in it."""
    chosen = os.environ.get("HSASTREAM_CACHE_DIR")
    folder = Path(chosen or platformdirs.user_cache_path("hsastream"), "kernels")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        logger().info("cache_unusable", folder=str(folder), reason=str(error))
        return None
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        logger().warning("cache_unusable", folder=str(folder), reason="others can write to it")
        return None
    return folder


def _digest(files: Sequence[str]) -> bytes:
    each = (hashlib.sha256(Path(name).read_bytes()).digest() for name in files)
    return hashlib.sha256(b"".join(each)).digest()


def _read(path: Path) -> Image | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(path.name.encode() + data[32:]).digest() != data[:32]:
        return None
    code, probes, includes, digest, log = msgpack.unpackb(data[32:])
    names = [os.fsdecode(name) for name in includes]
    try:
        if _digest(names) != digest:
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the least recently used go first
    return Image(code, probes, names, log)


def _write(path: Path, image: Image, started: float) -> None:
    digest, now = _digest(image.includes), time.time()
    if any(started < Path(name).stat().st_ctime <= now for name in image.includes):
        return
    includes = [os.fsencode(name) for name in image.includes]
    payload = msgpack.packb([image.code, dict(image.probes), includes, digest, image.log])
    descriptor, partial = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(hashlib.sha256(path.name.encode() + payload).digest() + payload)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _ENTRY.fullmatch(path.name):
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def compile_cached(compiler: Compiler, source: str, options: Sequence[str]) -> Image:
    """Blocking."""
    if re.search("[\0\ud800-\udfff]", source):
        raise CompileError("the source is not text: it holds a NUL or a lone surrogate")
    key, folder = _key(compiler, source, options), _folder()
    if key is not None and folder is not None and (image := _read(folder / key)):
        logger().debug("compiled", cached=True)
        return image
    started = time.time()
    try:
        image = compile_with_implicit(compiler, source, options)
    except CompileError as error:
        raise CompileError(explain(str(error), source)) from error.__cause__
    logger().debug("compiled", cached=False)
    # A header that was edited during the compile may or may not be in the result.
    if key is not None and folder is not None and key == _key(compiler, source, options):
        try:
            _write(folder / key, image, started)
            _trim(folder)
        except OSError as error:
            logger().info("cache_unusable", folder=str(folder), reason=str(error))
    return image
