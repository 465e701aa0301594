"""The queue that OpenCL's `enqueue_kernel` writes to, as ROCm's device libraries lay it out.

A kernel claims a slot or an event by setting its bit in a mask, and fills it in. It rings no
doorbell. The host looks only between rounds of children, while none of the queue's kernels runs.
So it needs no atomics, and a child's parent has always ended, which satisfies every enqueue flag.
"""

import struct
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hsastream.abi.packet import Geometry

SLOTS, EVENTS, WAITS = 1024, 1024, 8
ARGUMENT_BYTES = 1280  # a block and its hidden arguments
ROUND = 32  # children at a time; the smallest hardware queue has 64 packets
STEPS = 128  # commands that are handled before the event loop gets a turn

_HEADER = struct.Struct("<IIQQQ4xIII16x")
# The device libraries call a slot a wrap: a dispatch packet, wrapped in what schedules it.
_WRAP = struct.Struct("<I4xI4xQQQI20x2xH3H2x3I4xIQQ16x")
_WRAP_PRESETS = struct.Struct("<32xQ64xQ16x")  # the addresses of its wait list and its arguments
_EVENT = np.dtype([("state", "<i4"), ("references", "<u4"), ("times", "<3u8"), ("capture", "<u8")])
_READY, _MARKER = 2, 3
_COMPLETE, _FAILED = 0, -1

# The wraps must follow the header. The rest is found through pointers, so its places are our own.
_ALIGNMENT = 128  # that of long16, the widest type
_ROOT = SLOTS  # one more wrap, for the kernel that the host launched
_WRAPS = _HEADER.size
_EVENTS = _WRAPS + _WRAP.size * (SLOTS + 1)
_EVENT_MASK = _EVENTS + _EVENT.itemsize * EVENTS
_SLOT_MASK = _EVENT_MASK + EVENTS // 8
_WAIT_LISTS = _SLOT_MASK + SLOTS // 8
_ARGUMENTS = -(-(_WAIT_LISTS + 8 * WAITS * SLOTS) // _ALIGNMENT) * _ALIGNMENT
QUEUE_BYTES = _ARGUMENTS + ARGUMENT_BYTES * SLOTS


class EnqueueError(Exception):
    """The launch cannot go on. The text says why, as the reason of a fault."""


def _damaged(what: str) -> EnqueueError:
    return EnqueueError(
        f"its device queue holds {what}. Either a kernel wrote over the queue or misused an event, "
        "or its device libraries lay the queue out in a way that hsastream does not know"
    )


class Dispatch(NamedTuple):
    kernel_object: int
    geometry: Geometry  # its `shared` counts static memory too; its offset is among the arguments
    arguments: int  # their address


@dataclass(eq=False, slots=True)
class _Scope:
    """An event, which completes when a command and all its descendants have ended.

    A command with no event joins its parent's scope, so a chain of any length takes no memory.
    """

    event: int | None
    outer: "_Scope | None"
    unfinished: int = 0
    start: int = 0
    end: int = 0


@dataclass(eq=False, slots=True)
class Command:
    """A child or a marker. Whoever runs it sets `times`, its start and end in nanoseconds."""

    dispatch: Dispatch | None  # None if there is nothing to run
    slot: int
    scope: _Scope
    owns_scope: bool
    waits: list[int]
    unmet: int
    failed: bool = False
    times: tuple[int, int] | None = None


class DeviceQueue:
    """`memory` has `QUEUE_BYTES`, and the device sees it at `address`, a multiple of 128."""

    def __init__(self, memory: memoryview, address: int) -> None:
        self.address, self.root = address, address + _WRAPS + _WRAP.size * _ROOT
        self._memory = memory
        self.events = np.frombuffer(memory, _EVENT, EVENTS, _EVENTS)
        self._empty = empty = bytearray(_WAIT_LISTS)
        places = address + _EVENT_MASK, address + _EVENTS, address + _SLOT_MASK
        _HEADER.pack_into(empty, 0, SLOTS, EVENTS, *places, WAITS, ARGUMENT_BYTES, 1)
        for slot in range(SLOTS):
            _WRAP_PRESETS.pack_into(empty, _WRAPS + _WRAP.size * slot, *self._presets(slot))
        self.reset()

    def reset(self) -> None:
        """Also takes back the events that kernels did not release."""
        self._memory[: len(self._empty)] = self._empty

    def _presets(self, slot: int) -> tuple[int, int]:
        waits, arguments = _WAIT_LISTS + 8 * WAITS * slot, _ARGUMENTS + ARGUMENT_BYTES * slot
        return self.address + waits, self.address + arguments

    def _index(self, address: int, start: int, size: int, count: int, what: str) -> int:
        index, excess = divmod(address - self.address - start, size)
        if excess or not 0 <= index < count:
            raise _damaged(f"{address:#x} in place of {what}")
        return index

    def _event(self, address: int) -> int:
        event = self._index(address, _EVENTS, _EVENT.itemsize, EVENTS, "an event")
        if not self.events["references"][event]:
            raise _damaged("an event that was released")
        return event

    def _clear(self, mask: int, index: int) -> None:
        self._memory[mask + index // 8] &= ~(1 << index % 8)

    def taken(self) -> int:
        """A bit for each slot in use."""
        return int.from_bytes(self._memory[_SLOT_MASK:_WAIT_LISTS], "little")

    def in_order(self, slots: int) -> list[int]:
        """The slots of these bits, in the order in which they were enqueued."""
        found = []
        while slots:
            found.append(slot := slots.bit_length() - 1)
            slots ^= 1 << slot
        words = self._memory[_WRAPS:_EVENTS].cast("I")
        return sorted(found, key=lambda slot: words[slot * _WRAP.size // 4 + 2])

    def read(self, slot: int) -> tuple[Dispatch | None, int, int | None, list[int]]:
        """What it runs, its parent's slot, its event, and the events that it waits for."""
        fields = _WRAP.unpack_from(self._memory, _WRAPS + _WRAP.size * slot)
        state, _, event, parent, wait_list, count, dimensions = fields[:7]
        block, items, (shared, kernel_object, arguments) = fields[7:10], fields[10:13], fields[13:]
        if state not in (_READY, _MARKER):
            raise _damaged(f"a command in state {state}")
        if (wait_list, arguments) != self._presets(slot) or count > WAITS:
            raise _damaged("a command whose wait list or arguments are out of place")
        dispatch = None
        if state == _READY and all(items):
            if dimensions not in (1, 2, 3):
                raise _damaged(f"a range of {dimensions} dimensions")
            geometry = Geometry(items, block, dimensions, shared)
            dispatch = Dispatch(kernel_object, geometry, arguments)
        waits = struct.unpack_from(f"<{count}Q", self._memory, wait_list - self.address)
        return (
            dispatch,
            self._index(parent, _WRAPS, _WRAP.size, SLOTS + 1, "a parent"),
            self._event(event) if event else None,
            [self._event(address) for address in waits],
        )

    def is_marker(self, slot: int) -> bool:
        return bool(_WRAP.unpack_from(self._memory, _WRAPS + _WRAP.size * slot)[0] == _MARKER)

    def free(self, slot: int) -> None:
        _WRAP_PRESETS.pack_into(self._memory, _WRAPS + _WRAP.size * slot, *self._presets(slot))
        self._clear(_SLOT_MASK, slot)

    def release(self, event: int) -> None:
        references = self.events["references"]
        if not references[event]:
            raise _damaged("an event that was released too often")
        references[event] -= 1
        if not references[event]:
            self.events["times"][event] = self.events["capture"][event] = 0
            self._clear(_EVENT_MASK, event)


class Tree:
    """Schedules the descendants of one launch, which has ended.

    `capture` writes bytes to an address that a kernel gave to `capture_event_profiling_info`.
    """

    def __init__(self, queue: DeviceQueue, capture: Callable[[int, bytes], None]) -> None:
        self._queue, self._capture = queue, capture
        self._known = 0  # a bit for each slot that has been read
        self._used = 0  # how many slots were in use before the last round
        self._ready: deque[deque[Command]] = deque()  # by the round that readied them
        self._newest: deque[Command] = deque()
        self._ended: deque[Command] = deque()
        self._markers: deque[Command] = deque()  # with no wait list, so they follow all else
        self._waiters: dict[int, list[Command]] = {}  # by event
        self._awaited = np.zeros(EVENTS, bool)
        self._now = 0  # when the last child ended

    def rounds(self) -> Generator[list[Command], None, None]:
        """The children to run before the next round is asked for. Raises `EnqueueError`.

        A round is empty where much had to be done, so that the caller can do something else.
        """
        parents = {_ROOT: _Scope(None, None, unfinished=1)}
        while True:
            for steps, _ in enumerate(self._settle(parents), 1):
                if steps % STEPS == 0:
                    yield []
            if not (children := self._choose()):
                if not self._markers:
                    break
                self._ended.append(self._markers.popleft())
            yield children
            self._ended += children
            parents = {child.slot: child.scope for child in children}
        if self._waiters:
            raise EnqueueError("its children wait for an event that nothing is left to set")

    def _settle(self, parents: dict[int, _Scope]) -> Iterator[None]:
        """Does all that follows from a round, and yields after each step."""
        for slot in self._queue.in_order(self._queue.taken() & ~self._known):
            self._admit(slot, parents)
            yield
        # Kernels set user events without a word to the host.
        for event in np.flatnonzero(self._awaited & (self._queue.events["state"] <= _COMPLETE)):
            yield from self._notify(int(event))
        while self._ended:
            yield from self._end(self._ended.popleft())

    def _choose(self) -> list[Command]:
        """The newest first, as depth first takes few slots.

        Children that poll by enqueuing themselves could starve the one that they wait for. They
        leave the queue as full as it was, so in that case the oldest gets a place too.
        """
        used = self._known.bit_count()
        steady, self._used = used == self._used, used
        ready = self._ready
        if self._newest:
            ready.append(self._newest)
            self._newest = deque()
        children: list[Command] = []
        while ready and len(children) < ROUND:
            end = 0 if steady and not children else -1
            children.append(ready[end].popleft())
            if not ready[end]:
                del ready[end]
        return children

    def _admit(self, slot: int, parents: dict[int, _Scope]) -> None:
        dispatch, parent, event, waits = self._queue.read(slot)
        if (scope := parents.get(parent)) is None:
            raise _damaged("a command whose parent did not run")
        self._known |= 1 << slot
        scope.unfinished += 1
        if event is not None:
            scope = _Scope(event, scope, unfinished=1)
        command = Command(dispatch, slot, scope, event is not None, waits, unmet=len(waits))
        for awaited in waits:
            self._waiters.setdefault(awaited, []).append(command)
            self._awaited[awaited] = True
        if not waits and self._queue.is_marker(slot):
            self._markers.append(command)
        elif not waits:
            self._start(command)

    def _notify(self, event: int) -> Iterator[None]:
        self._awaited[event] = False
        failed = bool(self._queue.events["state"][event] < _COMPLETE)
        for command in self._waiters.pop(event, ()):
            command.failed |= failed
            command.unmet -= 1
            if not command.unmet:
                self._start(command)
            yield

    def _start(self, command: Command) -> None:
        for event in command.waits:
            self._queue.release(event)
        (self._newest if command.dispatch and not command.failed else self._ended).append(command)

    def _end(self, command: Command) -> Iterator[None]:
        """Its children have been read, so nothing refers to its slot any more."""
        self._queue.free(command.slot)
        self._known ^= 1 << command.slot
        start, end = command.times or (self._now, self._now)
        self._now = max(self._now, end)
        scope = command.scope
        if command.owns_scope:
            scope.start, scope.end = start, end
            if command.failed:
                self._queue.events["state"][scope.event] = _FAILED
        scope.unfinished -= 1
        yield
        while not scope.unfinished and scope.event is not None and scope.outer is not None:
            self._complete(scope.event, scope.start, scope.end)
            yield
            yield from self._notify(scope.event)
            scope = scope.outer
            scope.unfinished -= 1

    def _complete(self, event: int, start: int, end: int) -> None:
        record = self._queue.events[event]
        record["state"] = min(record["state"], _COMPLETE)
        record["times"] = start, end, self._now  # for a kernel that asks later
        if address := int(record["capture"]):
            self._capture(address, struct.pack("<QQ", end - start, self._now - start))
        self._queue.release(event)
