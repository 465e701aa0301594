"""A fixed sequence of launches, replayed for one call and one future."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from hsastream import fastpath
from hsastream.abi.packet import PACKET_BYTES
from hsastream.backends.base import Step
from hsastream.buffer import Buffer
from hsastream.errors import ArgumentError
from hsastream.kernel import Bound
from hsastream.native._core import ffi, lib
from hsastream.parameters import describe
from hsastream.scheduler import queue as queue_module
from hsastream.scheduler.ordering import Hazards, History
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.work import Latch, Work

if TYPE_CHECKING:
    from hsastream.device import Device


def _distinct(buffers: Iterable[Buffer]) -> dict[tuple[int, int, bool], Buffer]:
    return {(buffer._address, buffer.nbytes, buffer._ordered): buffer for buffer in buffers}


def _image(bound: Bound) -> bytes:
    image, end = bound._plan._image, PACKET_BYTES + len(bound._packed)
    return image[:PACKET_BYTES] + bound._packed + image[end:]


def dependencies(launches: Sequence[Bound]) -> list[tuple[int, ...]]:
    """For each launch, the earlier ones that it must follow."""
    memory, indices, found = History(2**64), dict[Work, int](), []
    for index, bound in enumerate(launches):
        work: Any = Latch()
        work._lane, indices[work], hazards = work, index, Hazards()  # each is its own lane
        writes = [(buffer._address, buffer.nbytes) for buffer in bound._writes]
        if bound.kernel._entry.hidden_state:  # an address that no buffer has stands for it
            writes.append((2**63 + id(bound.kernel.module), 1))
        # Every launch reads one more, which a launch that might touch anything writes.
        reads = [(buffer._address, buffer.nbytes) for buffer in bound._reads]
        (writes if bound._opaque() else reads).append((2**63, 1))
        for track, spans in ((memory.read, reads), (memory.write, writes)):
            for address, size in spans:
                if size:
                    track(address, address + size, work, work, hazards)
        found.append(tuple(sorted({indices[other] for other in hazards.needs | hazards.follows})))
    return found


class Batch:
    """Launches that go to a ring together: as one packet if the backend can, else as one each."""

    def __init__(self, launches: Sequence[Bound], packet: bytes | None, kept: object = None):
        self.launches, self._kept = launches, kept
        self.kernel, self.kernels = launches[-1].kernel, tuple(bound.kernel for bound in launches)
        self.whole = packet is not None
        written = _distinct(buffer for bound in launches for buffer in bound._writes)
        read = _distinct(buffer for bound in launches for buffer in bound._reads)
        self._writes = list(written.values())
        self._reads = [buffer for key, buffer in read.items() if key not in written]
        images = [packet] if packet is not None else list(map(_image, launches))
        self._images = [ffi.from_buffer(image) for image in images]
        plans = [
            (image, len(image) - PACKET_BYTES, 0, bound._plan.native.alignment)
            for image, bound in zip(self._images, launches, strict=False)
        ]
        self._plans = ffi.new("hs_plan[]", plans)

    def _write(self, queue: Queue, timed: bool) -> int:
        if self.whole and timed:
            return int(lib.hs_launch_timed(queue.ring, self._plans, b""))
        return int(lib.hs_launch_all(queue.ring, self._plans, len(self._plans)))


def _fitting(launches: Iterable[Bound]) -> Iterator[list[Bound]]:
    """Runs that take at most a quarter of a ring and of its slab, so that each finds room."""
    run: list[Bound] = []
    size = 0
    for bound in launches:
        needed = bound._plan.native.kernarg_size + bound._plan.native.alignment
        full = len(run) == queue_module.RING_CAPACITY // 4
        if run and (full or size + needed > queue_module.SLAB_BYTES // 4):
            yield run
            run, size = [], 0
        run.append(bound)
        size += needed
    yield run


class Graph:
    """Made by `device.graph`. It means its launches in order, and keeps their buffers alive."""

    _fast = staticmethod(fastpath.decline)

    def __init__(self, device: Device, launches: Iterable[Bound]) -> None:
        if not isinstance(launches, Iterable):
            raise ArgumentError(f"graph takes a list of bound launches, not {describe(launches)}")
        self.launches = tuple(launches)
        self._device, self._scheduler = device, device._scheduler
        for bound in self.launches:
            if not isinstance(bound, Bound):
                raise ArgumentError(f"graph takes what kernel.bind returns, not {describe(bound)}")
            if bound._scheduler is not self._scheduler:
                raise ArgumentError(f"{bound!r} was loaded on another device than {device!r}")
        self._parts = self._split(self.launches)

    @cached_property
    def dependencies(self) -> list[tuple[int, ...]]:
        """For each launch, the indices of the earlier ones that it must follow."""
        return dependencies(self.launches)

    @cached_property
    def _timed_parts(self) -> list[Bound | Batch]:
        """The same, but the first and the last are single packets, which can be timed."""
        if len(self.launches) < 3:
            return list(self.launches)
        ends = self._parts[0], self._parts[-1]
        if all(isinstance(part, Bound) or part.whole for part in ends):
            return self._parts
        return [self.launches[0], *self._split(self.launches[1:-1]), self.launches[-1]]

    def _split(self, launches: Sequence[Bound]) -> list[Bound | Batch]:
        """A kernel that talks is launched by itself, as its output is tied to its launch."""
        parts: list[Bound | Batch] = []
        for talks, group in groupby(launches, lambda bound: bool(bound._plan.talk)):
            run = list(group)
            parts += run if talks or len(run) == 1 else self._batches(run)
        return parts

    def _batches(self, launches: list[Bound]) -> list[Batch]:
        backend = self._scheduler.backend
        if backend.replays:
            after = dependencies(launches)
            entries = (bound.kernel._entry for bound in launches)
            replay = backend.replay(list(map(Step, entries, map(_image, launches), after)))
            return [Batch(launches, replay.packet, self._device._resources.keep(replay))]
        return [Batch(run, None) for run in _fitting(launches)]

    def __len__(self) -> int:
        return len(self.launches)

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} launches>"
