"""Connects a loaded program's LLVM libc to ports on the host."""

import os
import threading
from contextlib import ExitStack
from typing import NamedTuple

from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.heap import slab_heap
from hsastream.backends.hsa.protocols import libc, wire
from hsastream.errors import LoadError
from hsastream.native._hsa import ffi, lib

_POINTER, _STRUCT = "__llvm_libc_rpc_client", "__llvm_rpc_client"


class Client(NamedTuple):
    symbol: str
    dialect: libc.Dialect


def _unknown_layout(found: str) -> LoadError:
    return LoadError(
        f"the code object uses a layout of LLVM libc's RPC that hsastream does not know: expected "
        f"a client of {libc.CLIENT.size} bytes, but {found}. Use the libc of LLVM 19 to 22."
    )


def find_client(code: CodeObject) -> Client | None:
    known = (_POINTER, 8, libc.LLVM_19), (_STRUCT, libc.CLIENT.size, libc.LATER)
    for name, size, dialect in known:
        if symbol := code.symbols.get(name):
            if symbol.size != size:
                raise _unknown_layout(f"{name} has {symbol.size}")
            return Client(name, dialect)
    return None


def _follow(gpu: Agent, code: CodeObject, pointer: int) -> int:
    """The struct that LLVM 19's symbol points to, which must be the program's own."""
    value = int.from_bytes(gpu.rocr.read(pointer, 8), "little")
    start = value - pointer + code.symbols[_POINTER].address
    sizes = {symbol.size for symbol in code.symbols.values() if symbol.address == start} - {0}
    if sizes and libc.CLIENT.size not in sizes:
        raise _unknown_layout(f"{_POINTER} points to one of {max(sizes)}")
    if not any(start in span and start + libc.CLIENT.size <= span.stop for span in code.writable):
        raise _unknown_layout(f"{_POINTER} points to no room for one")
    return value


class ProgramPorts:
    """They serve one launch at a time. The lock keeps `close`, on any thread, from the rest."""

    def __init__(
        self, gpu: Agent, allocator: Allocator, code: CodeObject, client: Client, address: int
    ) -> None:
        self._gpu = gpu
        self._client = _follow(gpu, code, address) if client.symbol == _POINTER else address
        self._lock = threading.Lock()
        self._launch: tuple[int, int] | None = None  # ring and position
        count = min(libc.MOST_PORTS, gpu.resident_waves() + 7 & -8)
        wave_size = 32 if all(k.wavefront_size == 32 for k in code.kernels.values()) else 64
        with ExitStack() as undo:
            memory = allocator.allocate(libc.buffer_bytes(count, wave_size), "host")
            undo.callback(allocator.free, memory)
            heap = slab_heap(allocator)
            undo.callback(heap.clear)
            self._ports = ports = libc.Ports(memory, count, wave_size, client.dialect, heap)
            self._write_client()
            self._poller = lib.hs_hsa_poller_create(ports.host_flags, ports.device_flags, count)
            if not self._poller:
                raise LoadError(f"cannot start a thread: {os.strerror(ffi.errno)}")
            undo.callback(lib.hs_hsa_poller_destroy, self._poller)
            self._release = undo.pop_all()

    def _write_client(self) -> None:
        self._gpu.rocr.write(self._client, self._ports.client())

    def begin(self, ring: int, position: int) -> None:
        with self._lock:
            self._launch = ring, position
            self._ports.begin(position)
            lib.hs_hsa_poller_watch(self._poller, ring, position)

    def serve(self, ring: int, position: int, batch: wire.Batch | None) -> None:
        """Serves a round of this launch's, given a batch, and has the loop woken for the next."""
        with self._lock:
            if self._launch == (ring, position):
                if batch is not None:
                    self._ports.serve(batch)
                lib.hs_hsa_poller_watch(self._poller, ring, position)

    def end(self, ring: int, position: int, *, trapped: bool) -> None:
        with self._lock:
            if self._launch == (ring, position):
                self._launch = None
                lib.hs_hsa_poller_watch(self._poller, 0, 0)
                if trapped:  # its waves may have held ports
                    self._ports.reset()
                    self._write_client()

    def close(self) -> None:
        with self._lock:
            self._launch = None
            self._release.close()
