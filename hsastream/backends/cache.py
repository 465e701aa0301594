"""The compile cache: private to its user, bounded, and safe to share between processes.

An entry is named by a hash of all that went into it, written whole by a rename, and checked against
its own hash when read. Whatever goes wrong with the cache costs only a compile.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgpack
import platformdirs

from hsastream.backends.base import Compiler, Image
from hsastream.errors import CompileError
from hsastream.log import logger

MOST_BYTES = 512 << 20

_ENTRY = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")
_INCLUDE = re.compile(rb"(?:#\s*(?:include|include_next|import|embed)\b|__has_include\s*\()\s*(.*)")
_LITERAL = re.compile(rb'[<"]([^>"\0]+)[>"]')
_FOLDER_OPTIONS = ("--include-path=", "-isystem", "-iquote", "-idirafter", "-I")
_FORCED_OPTIONS = ("--pre-include=", "-include", "-imacros")
_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")


class Untraceable(Exception):
    """The source includes a file whose name only the preprocessor knows."""


def _values(options: Sequence[str], prefixes: tuple[str, ...]) -> Iterator[str]:
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if prefix := next((prefix for prefix in prefixes if option.startswith(prefix)), None):
            yield option.removeprefix(prefix).strip() or following


def _included(text: bytes) -> Iterator[str]:
    for found in _INCLUDE.finditer(re.sub(rb"\\\r?\n", b"", text)):
        if (literal := _LITERAL.match(found[1])) is None:
            raise Untraceable
        yield os.fsdecode(literal[1])


def reachable_headers(source: str, options: Sequence[str]) -> dict[Path, bytes]:
    """Every file that an include could mean, whichever conditionals hold and folder wins."""
    folders = [*_values(options, _FOLDER_OPTIONS), "."]
    folders += [part for name in _PATH_VARIABLES for part in os.environ.get(name, "").split(":")]
    if any(option.startswith("@") for option in options):
        raise Untraceable
    wanted = [(".", name) for name in _included(source.encode())]
    wanted += [(".", name) for name in _values(options, _FORCED_OPTIONS)]
    found: dict[Path, bytes] = {}
    while wanted:
        beside, name = wanted.pop()
        for folder in dict.fromkeys([beside, *folders]):
            path = Path(folder, name)
            with contextlib.suppress(OSError):
                if path.is_file() and path.resolve() not in found:
                    text = found[path.resolve()] = path.read_bytes()
                    wanted += [(str(path.parent), inner) for inner in _included(text)]
    return found


def _key(compiler: Compiler, source: str, options: Sequence[str]) -> str | None:
    try:
        headers = reachable_headers(source, options)
    except Untraceable:
        return None
    parts = (compiler.identity, source, list(options), list(headers.items()))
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


def _read(path: Path) -> Image | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(path.name.encode() + data[32:]).digest() != data[:32]:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # the least recently used go first
    return Image(*msgpack.unpackb(data[32:]))


def _write(path: Path, image: Image) -> None:
    payload = msgpack.packb([image.code, dict(image.probes)])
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
    image = compiler.compile(source, options)
    logger().debug("compiled", cached=False)
    # A header that was edited during the compile may or may not be in the result.
    if key is not None and folder is not None and key == _key(compiler, source, options):
        try:
            _write(folder / key, image)
            _trim(folder)
        except OSError as error:
            logger().info("cache_unusable", folder=str(folder), reason=str(error))
    return image
