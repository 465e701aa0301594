"""C++ names, as the C++ runtime spells them.

A name refers back to its own parts, so 300 bytes of it can spell out to terabytes, and a call to
the demangler cannot be stopped. A name that might grow far is spelled by a process that can be.
That blocks, so what the event loop will ask for is spelled beforehand, by `spell_ahead`.
"""

import functools
import os
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cffi import FFI

_LIBRARY = "libstdc++.so.6"
_LONGEST = 16384  # the demangler recurses on the C stack
_LONGEST_SPELLED = 1 << 16
_SAFE_GROWTH = 1 << 18
_REFERENCE, _PACK = re.compile(rb"[ST][0-9A-Z]*_"), re.compile(rb"Dp|sp")

_SPELLER_SECONDS = 0.25  # so the many names of one binary share a process, and none lingers
# A line of hex for each. The timer counts CPU time, so a busy machine changes no answer.
_SPELLER = f"""
import ctypes, signal, sys
spell = ctypes.CDLL("{_LIBRARY}").__cxa_demangle
spell.restype = ctypes.c_char_p
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
while line := sys.stdin.readline().strip():
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    text = spell(bytes.fromhex(line), None, None, None) or b""
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(text[:{_LONGEST_SPELLED + 1}].hex(), flush=True)
"""


class _Speller:
    """Any thread may call it. The lock keeps each answer with its question."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def spell(self, mangled: bytes) -> bytes:
        question = f"{mangled.hex()}\n".encode()
        with self._lock:
            child, self._child = self._child, None  # kept only if it answers
            if child is None:
                command, pipe = [sys.executable, "-I", "-S", "-c", _SPELLER], subprocess.PIPE
                child = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
                )
                try:
                    threading.Timer(_SPELLER_SECONDS, self._end, [child]).start()
                except (RuntimeError, MemoryError):  # no thread could end it later
                    return bytes.fromhex(child.communicate(question)[0].decode())
            assert child.stdin and child.stdout
            child.stdin.write(question)
            child.stdin.flush()
            if answer := child.stdout.readline():
                self._child = child
            return bytes.fromhex(answer.decode())

    def _end(self, child: subprocess.Popen[bytes]) -> None:
        with self._lock, suppress(OSError), child:
            if self._child is child:
                self._child = None
            child.kill()


@functools.cache
def _speller(pid: int) -> _Speller:
    """A forked process cannot share its parent's."""
    return _Speller()


@functools.cache
def _runtime() -> tuple[Any, Any]:
    ffi = FFI()
    ffi.cdef("char *__cxa_demangle(const char *, char *, size_t *, int *); void _ZdlPv(void *);")
    return ffi, ffi.dlopen(_LIBRARY)


def _might_grow_far(mangled: bytes) -> bool:
    """A reference at most doubles the text, and a pack repeats it once for each element."""
    references = _REFERENCE.findall(mangled)
    packs = len(_PACK.findall(mangled)) if any(b"T" in each for each in references) else 0
    return bool(len(mangled) ** (1 + min(packs, 8)) << len(references) > _SAFE_GROWTH)


@dataclass
class Spelling:
    """For as long as one is kept, its name needs no process."""

    text: bytes


_kept: weakref.WeakValueDictionary[bytes, Spelling] = weakref.WeakValueDictionary()


def _encode(mangled: str) -> bytes:
    """Before GCC 13 the demangler lacks the 16-bit floats, so two types that it knows stand in."""
    return mangled.replace("DF16_", "Dh").replace("DF16b", "De").encode()


def spell_ahead(names: Iterable[str]) -> list[Spelling]:
    """Blocking. Keep the result for as long as these names may be asked for."""
    encoded = (_encode(name) for name in names if len(name) <= _LONGEST)
    far = filter(_might_grow_far, encoded)
    return [_kept.setdefault(mangled, Spelling(_spell(mangled))) for mangled in far]


def _spell(mangled: bytes) -> bytes:
    if (kept := _kept.get(mangled)) is not None:
        return kept.text
    if _might_grow_far(mangled):
        with suppress(OSError):
            return _speller(os.getpid()).spell(mangled)
        return b""
    ffi, library = _runtime()
    spell, delete = (ffi.addressof(library, name) for name in ("__cxa_demangle", "_ZdlPv"))
    spelled = spell(mangled, ffi.NULL, ffi.NULL, ffi.NULL)
    # The library's `operator delete` calls the `free` that matches its `malloc`. Looking `free` up
    # by name would miss that of glibc's checking allocator, which has no default version.
    return bytes(ffi.string(ffi.gc(spelled, delete))) if spelled else b""


@functools.lru_cache(maxsize=4096)
def demangle_type(mangled: str) -> str | None:
    """None if it is not a mangled name, or is too long to be of use."""
    if len(mangled) > _LONGEST:
        return None
    spelled = _spell(_encode(mangled))
    if not 0 < len(spelled) <= _LONGEST_SPELLED:
        return None
    return spelled.decode(errors="replace").replace("decimal128", "__bf16")


def demangle(name: str) -> str:
    """A symbol with its parameters, such as `void fill<long>(long*, long)`. C names stay."""
    return (name.startswith("_Z") and demangle_type(name)) or name


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for at, character in enumerate(text):
        depth += (character in "<([{") - (character in ">)]}")
        if character == separator and depth == 0:
            parts.append(text[start:at].strip())
            start = at + 1
    return [*parts, text[start:].strip()]


def _without_result(name: str) -> str:
    """A template's symbol spells its result, which may be such as `enable_if<true, void>::type`."""
    return split_outside_brackets(name, " ")[-1] if name.endswith(">") else name


def split_function(symbol: str) -> tuple[str, str | None]:
    """The plain name, such as `fill<long>`, and the parameter list if the symbol has one."""
    text = demangle(symbol).removeprefix("void ")
    if text != symbol and text.endswith(")"):
        depth = 0
        for at in range(len(text) - 1, 0, -1):
            depth += (text[at] == ")") - (text[at] == "(")
            if depth == 0:
                return _without_result(text[:at]), text[at + 1 : -1]
    return text, None
