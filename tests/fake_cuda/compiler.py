"""Stands in for NVRTC: a cubin is the cpu backend's library, with its machine changed."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hsastream.abi import usage
from hsastream.abi.references import References
from hsastream.backends.base import Compiler, Image
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.compiler.cache import compile_cached
from hsastream.compiler.probe import read_probe

_MACHINE_AT, _EM_CUDA = 18, (190).to_bytes(2, "little")
_REFERENCES = re.compile(rb"\[\[\[\d+, \[[^\0]*\}\](?=\0)")  # what `References.dumps` wrote


class FakeCompiler(Compiler):
    def __init__(self, *_target: object) -> None:
        self._host = HostCompiler()

    @property
    def identity(self) -> str:
        return f"fake-cuda-{self._host.identity}"

    def compile(self, source: str, options: Sequence[str]) -> Image:
        """Through the cache, where the same test on `cpu` has usually left the library."""
        from hsastream.backends.cuda.variables import POLLING  # that import installs the fake

        image = compile_cached(self._host, source, options)
        code = image.code[:_MACHINE_AT] + _EM_CUDA + image.code[_MACHINE_AT + len(_EM_CUDA) :]
        # There is no PTX to read, so a kernel polls if it takes a pointer to `volatile`.
        polls = {
            name: [POLLING] * any("volatile" in each.text for each in read_probe(probe) or ())
            for name, probe in image.probes.items()
        }
        return replace(image, code=usage.attach(code, {POLLING: [], **polls}))

    def connect(self, ptx: bytes) -> bytes:
        """The driver runs no PTX that prints, and will say so."""
        return ptx


def references(*cubins: bytes) -> list[References]:
    """Which variables each kernel uses. The backend would read that from the PTX."""
    return [References.loads(found[0]) for found in map(_REFERENCES.search, cubins) if found]
