"""Caches on disk: private to their user, bounded, and safe to share between processes.

An entry is named by a hash of all that went into it, written whole by a rename, and checked against
its own hash when read. Whatever goes wrong with one costs only the work of making it again.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import platformdirs

from hsastream.log import logger

_ENTRY = re.compile(r"[0-9a-f]{64}(\.\w+\.part)?")


def key_of(*parts: object) -> str:
    """Each part must have the same `repr` in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclass
class Store:
    """A folder of entries that MessagePack can hold. Its methods block."""

    name: str
    most_bytes: int

    def get(self, key: str) -> Any:
        """None if it is missing or damaged."""
        if (folder := self._folder()) is None:
            return None
        try:
            data = (folder / key).read_bytes()
        except OSError:
            return None
        if _seal(key, data[32:]) != data[:32]:
            return None
        with contextlib.suppress(OSError):
            (folder / key).touch()  # the least recently used go first
        return msgpack.unpackb(data[32:])

    def put(self, key: str, value: Any) -> None:
        if (folder := self._folder()) is None:
            return
        payload = msgpack.packb(value)
        try:
            descriptor, partial = tempfile.mkstemp(".part", f"{key}.", folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_seal(key, payload) + payload)
                Path(partial).replace(folder / key)
            finally:
                Path(partial).unlink(missing_ok=True)
            self._trim(folder)
        except OSError as error:
            logger().info("cache_unusable", folder=str(folder), reason=str(error))

    def _folder(self) -> Path | None:
        """None if it cannot be made, or if someone else could plant code in it."""
        chosen = os.environ.get("HSASTREAM_CACHE_DIR")
        folder = Path(chosen or platformdirs.user_cache_path("hsastream"), self.name)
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

    def _trim(self, folder: Path) -> None:
        entries = []
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    entries.append(((status := path.stat()).st_mtime, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.most_bytes:
                path.unlink(missing_ok=True)


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


KERNELS = Store("kernels", 512 << 20)
TUNINGS = Store("tunings", 4 << 20)
