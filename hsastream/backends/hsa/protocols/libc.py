"""The host's side of LLVM libc's RPC.

Only the event loop calls this. A port is the host's while its two flags differ, and the release
store that makes them equal ends a round. A wave that finds no free port waits for one. Each
request is a generator that takes one step a round, so a slow wave holds up nobody.
"""

import struct
from collections.abc import Generator
from typing import NamedTuple

from hsastream.backends.hsa.protocols import wire
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.native._hsa import lib
from hsastream.rpc import printf
from hsastream.rpc.requests import Abort, Print

MOST_PORTS = 4096
CLIENT = struct.Struct("<I4x4Q512x")  # ports; host flags, device flags, headers, slots; locks

_HEADER = struct.Struct("<QI4x")  # lane mask, opcode
_SLOT = 64
_NOTHING, _EXIT, _PUTS, _MALLOC, _FREE, _ABORT, _FLUSH = 0, 1, 5, 10, 11, 13, 19
# Each of these starts three opcodes: to stdout, to stderr, and to a stream that is named first.
_WRITE, _PRINTF, _PACKED_PRINTF = 2, 21, 24
_STDOUT_TAG, _STDERR_TAG = 2, 3  # the low two bits of a stream

_Rounds = Generator[None, None, None]


class Dialect(NamedTuple):
    """How a release of the library numbers its requests."""

    opcode_mask: int
    first_opcode: int


LLVM_19 = Dialect(0xFFFF, 0)
LATER = Dialect(0xFFFFFFFF, 0x63000000)


def buffer_bytes(ports: int, wave_size: int) -> int:
    return ports * (8 + _HEADER.size + wave_size * _SLOT)


def _argument_sizes(text: bytes) -> list[tuple[int, bool]]:
    """The size of each argument that a format takes, and whether it is a string's address."""
    sizes = []
    for conversion in printf.parse(text).conversions:
        sizes += [(4, False)] * (conversion.width, conversion.precision).count(None)
        wide = conversion.is_real or conversion.kind in "sn" or conversion.bits == 64
        sizes.append((8 if wide else 4, conversion.kind == "s"))
    return sizes


class _Printf:
    """One lane's call."""

    def __init__(self, blob: bytes, *, packed: bool) -> None:
        self._format = blob.partition(b"\0")[0]
        self._places: list[tuple[int, int, bool]] = []
        self._values: list[bytes] = []
        self._strings: list[int] = []  # the arguments that still hold an address
        self.size = 0
        for size, is_string in _argument_sizes(self._format):
            start = self.size if packed else self.size + size - 1 & -size
            self._places.append((start, size, is_string))
            self.size = start + size

    def take_arguments(self, blob: bytes) -> None:
        for start, size, is_string in self._places:
            if len(value := blob[start : start + size]) < size:
                break
            if is_string and any(value):
                self._strings.append(len(self._values))
            self._values.append(b"(null)" if is_string and not any(value) else value)

    def wanted(self) -> int:
        """The address of a string for the device to send, or 0."""
        return int.from_bytes(self._values[self._strings[-1]], "little") if self._strings else 0

    def take_string(self, blob: bytes) -> None:
        if self._strings:
            self._values[self._strings.pop()] = blob

    def render(self) -> bytes:
        return printf.render(self._format, printf.Sized(self._values))


class Ports:
    """Borrows `buffer_bytes` of host memory. `count` is a multiple of 8."""

    def __init__(
        self, address: int, count: int, wave_size: int, dialect: Dialect, heap: Heap
    ) -> None:
        self.count, self._wave_size, self._dialect, self._heap = count, wave_size, dialect, heap
        self.host_flags, self.device_flags = address, address + 4 * count
        self._headers, self._slots = 8 * count, (8 + _HEADER.size) * count
        self._memory = wire.view(address, buffer_bytes(count, wave_size))
        self._words, self._flags = self._memory.cast("Q"), self._memory.cast("I")
        self._open: dict[int, _Rounds] = {}
        self._batch = wire.Batch()
        self._position = self._next = 0
        self._aborted = False
        self.reset()

    def client(self) -> bytes:
        """What the device's client struct holds while no port is taken."""
        places = self.host_flags + self._headers, self.host_flags + self._slots
        return CLIENT.pack(self.count, self.host_flags, self.device_flags, *places)

    def reset(self) -> None:
        """No kernel is using them."""
        self._memory[: self._slots] = bytes(self._slots)
        self._open.clear()

    def begin(self, position: int) -> None:
        """Requests from now on are this launch's."""
        self._position, self._aborted = position, False

    def serve(self, batch: wire.Batch) -> None:
        """One round on each port that asks, going on from where a full batch stopped."""
        self._batch = batch
        for port, end in ((self._next, self.count), (0, self._next)):
            while (
                port := lib.hs_hsa_next_port(self.host_flags, self.device_flags, port, end)
            ) < end:
                if batch.full:
                    self._next = port
                    return
                self._round(port)
                port += 1

    def _round(self, port: int) -> None:
        rounds = self._open.pop(port, None) or self._request(port)
        if next(rounds, True) is None:
            self._open[port] = rounds
        lib.hs_hsa_release_flag(self.host_flags + 4 * port, self._flags[self.count + port])

    def _abort(self, reason: str) -> None:
        if not self._aborted:
            self._aborted = True
            self._batch.add(Abort(self._position, reason))

    def _request(self, port: int) -> _Rounds:
        """Each `yield` hands the port back, and resumes when the device has written again."""
        mask, opcode = _HEADER.unpack_from(self._memory, self._headers + port * _HEADER.size)
        first = self._slots + port * self._wave_size * _SLOT
        slots = [first + lane * _SLOT for lane in wire.lanes(mask, self._wave_size)]
        opcode &= self._dialect.opcode_mask
        number = opcode - self._dialect.first_opcode
        if not slots or number == _NOTHING:
            return
        if _WRITE <= number <= _PUTS:
            yield from self._write(slots, number)
        elif _PRINTF <= number < _PACKED_PRINTF + 3:
            yield from self._printf(slots, number)
        elif number in (_EXIT, _ABORT):
            yield
            (status,) = struct.unpack_from("<i", self._memory, slots[0])
            self._abort(f"it called exit({status})" if number == _EXIT else "it called abort()")
        else:
            for slot in slots:
                answer = self._one_round(number, opcode, self._words[slot // 8])
                self._memory[slot : slot + _SLOT] = answer.to_bytes(_SLOT, "little")

    def _one_round(self, number: int, opcode: int, word: int) -> int:
        """Zeros also let a request that we refuse run through its rounds and end."""
        if number == _MALLOC:
            return self._heap.allocate(word)
        if number == _FREE:
            if refusal := self._heap.free(word):
                self._abort(refusal)
        elif number != _FLUSH:
            self._abort(
                f"it sent LLVM libc's RPC opcode {opcode} ({opcode:#x}), but hsastream serves only "
                "output to stdout and stderr, malloc, free, exit and abort"
            )
        return 0

    def _streams(self, slots: list[int], form: int) -> Generator[None, None, list[int]]:
        if form < 2:
            return [_STDERR_TAG if form else _STDOUT_TAG] * len(slots)
        tags = [self._words[slot // 8] & 3 for slot in slots]
        yield
        return tags

    def _blobs(self, slots: list[int]) -> Generator[None, None, list[bytes]]:
        """Ends within the last round, which can carry an answer."""
        sizes = [self._words[slot // 8] for slot in slots]
        blobs = [bytearray(self._memory[slot + 8 : slot + _SLOT]) for slot in slots]
        if max(sizes) > wire.MOST_MESSAGE:
            self._abort(f"a write of {max(sizes):,} bytes was cut at {wire.MOST_MESSAGE:,}")
        kept = [min(size, wire.MOST_MESSAGE) for size in sizes]
        for _ in range(_SLOT - 8, max(sizes), _SLOT):
            yield
            for blob, slot, size in zip(blobs, slots, kept, strict=True):
                if len(blob) < size:
                    blob += self._memory[slot : slot + _SLOT]
        return [bytes(blob[:size]) for blob, size in zip(blobs, kept, strict=True)]

    def _output(self, slot: int, tag: int, text: bytes) -> None:
        if tag in (_STDOUT_TAG, _STDERR_TAG):
            self._batch.add(Print(self._position, text, tag == _STDERR_TAG))
        else:
            self._abort("it wrote to a file, but hsastream serves only stdout and stderr")
            text = b""
        self._words[slot // 8], self._words[slot // 8 + 1] = len(text), 0

    def _write(self, slots: list[int], number: int) -> _Rounds:
        tags = yield from self._streams(slots, (number - _WRITE) % 3)
        blobs = yield from self._blobs(slots)
        for slot, tag, blob in zip(slots, tags, blobs, strict=True):
            self._output(slot, tag, blob + b"\n" * (number == _PUTS))

    def _printf(self, slots: list[int], number: int) -> _Rounds:
        tags = yield from self._streams(slots, (number - _PRINTF) % 3)
        formats = yield from self._blobs(slots)
        calls = [_Printf(blob, packed=number >= _PACKED_PRINTF) for blob in formats]
        for slot, call in zip(slots, calls, strict=True):
            self._words[slot // 8] = call.size
        yield
        for call, blob in zip(calls, (yield from self._blobs(slots)), strict=True):
            call.take_arguments(blob)
        while any(call.wanted() for call in calls):
            for slot, call in zip(slots, calls, strict=True):
                self._words[slot // 8 + 1] = call.wanted()
            yield
            for call, blob in zip(calls, (yield from self._blobs(slots)), strict=True):
                call.take_string(blob)
        for slot, tag, call in zip(slots, tags, calls, strict=True):
            self._output(slot, tag, call.render())
