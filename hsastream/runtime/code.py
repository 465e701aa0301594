"""Code that is loaded on an engine: its kernels' tables, and the histories of its variables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hsastream.args.catalogue import Catalogue
from hsastream.args.declaration import Declaration
from hsastream.args.signature import Signature, SizedSignature
from hsastream.backends.base import Entry, Program, Rpc, Unplaced
from hsastream.compiler.demangle import split_function
from hsastream.engine import queues
from hsastream.engine.engine import Engine
from hsastream.engine.history import LAUNCH, TRANSFER, WRITES
from hsastream.engine.memory import BYTE, tracked
from hsastream.engine.resources import Code
from hsastream.errors import LoadError
from hsastream.native._launch import Allocation, History, Span

_EXCLUSION = Unplaced()  # of a variable that the kernels which must take turns all write


@dataclass
class LoadedCode:
    engine: Engine
    code: Code[Program]
    catalogue: Catalogue
    warp_size: int = 32
    log: str = ""
    kernels: dict[str | Entry, Any] = field(default_factory=dict)  # as users know them
    variables: dict[int | Unplaced, Span] = field(default_factory=dict)

    def variable(self, address: int | Unplaced, size: int) -> Span:
        """Each has a history of its own, so one with no known address can have any."""
        if address not in self.variables:
            allocation = Allocation("device", self.code)
            start = address if isinstance(address, int) else 0
            place = History(start, size), start, size
            self.variables[address] = Span(self.engine, allocation, *place, (size,), BYTE)
        return self.variables[address]

    def scratch(self, size: int) -> Span:
        return tracked(self.engine.resources.allocate(size, "device"), (size,), BYTE)

    def implicit_accesses(self, entry: Entry) -> Iterator[tuple[Span, int]]:
        for address, size, writes in entry.globals():
            yield self.variable(address, size), LAUNCH | writes * WRITES
        if Rpc.EXCLUSIVE in entry.rpc:  # a write that reads nothing, so that no failure spreads
            yield self.variable(_EXCLUSION, 1), TRANSFER | WRITES
        if entry.takes_turns:
            yield self.engine.turn, TRANSFER | WRITES

    def signature(self, entry: Entry, declaration: Declaration) -> Signature:
        engine, entry = self.engine, declaration.apply(entry)
        needed = max(entry.info.kernarg_segment_size, entry.info.kernarg_segment_align)
        if needed > (most := queues.SLAB_BYTES // 4):
            name = split_function(entry.info.name)[0]
            raise LoadError(f"{name} takes {needed} bytes of arguments; the limit is {most}")
        kind = SizedSignature if SizedSignature.needed(entry, declaration) else Signature
        implicit, source = list(self.implicit_accesses(entry)), self.catalogue.source
        signature = kind(engine, engine.backend.limits, entry, declaration, implicit, source)
        if isinstance(signature, SizedSignature):
            signature.allocate = self.scratch
        if signature.stores_pointers:  # which may lead later kernels to its variables
            for address, size, writes in entry.globals():
                engine.queues.exposed.add(self.variable(address, size), writes=writes)
        return signature
