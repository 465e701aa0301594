"""The host's side of ROCm's hostcall: HIP's printf, assert and malloc, and `hs_call`.

Only the event loop calls this. A wave pushes a packet on the ready list and waits; the release
store that clears the packet's control word answers it. Waves never check for an empty free list,
so there must be a packet for each one that can be resident.
"""

import struct
from collections import deque
from functools import partial

from hsastream.backends.hsa.protocols import wire
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.native._hsa import lib
from hsastream.rpc import printf
from hsastream.rpc.requests import CALL_FAILED, CALL_WORDS, Abort, Call, Print

CALL_SERVICE = 0x6873  # ours: "hs"

_FUNCTION_CALL, _PRINTF, _MEMORY = 1, 2, 3
_BUFFER = struct.Struct("<6Q")  # headers, payloads, doorbell, free top, ready top, index mask
_HEADER = struct.Struct("<QQII")  # next, lane mask, service, control
_CALL = struct.Struct(f"<II{CALL_WORDS}q")  # opcode, count, words
_READY_TOP, _CONTROL, _HEADERS = 32, 20, 64
_LANES, _SLOT = 64, 64
_BEGIN, _END = 1, 2
_FAILED = CALL_FAILED % (1 << 64)


def _payloads_offset(packets: int) -> int:
    return _HEADERS + packets * _HEADER.size + _SLOT - 1 & -_SLOT


def buffer_bytes(packets: int) -> int:
    return _payloads_offset(packets) + packets * _LANES * _SLOT


class Hostcall:
    """Borrows `buffer_bytes(packets)` of host memory, and trusts nothing that it finds there."""

    def __init__(self, address: int, packets: int, doorbell: int, heap: Heap) -> None:
        self.address, self._packets, self._doorbell, self._heap = address, packets, doorbell, heap
        self._memory = wire.view(address, buffer_bytes(packets))
        self._words = self._memory.cast("Q")
        self._payloads = _payloads_offset(packets)
        self._mask = (1 << (packets - 1).bit_length()) - 1
        self._ready: deque[int] = deque()
        self._held: set[int] = set()  # packets collected and not yet released
        self._messages: dict[int, bytearray] = {}
        self._last_id = self._aborted = 0
        self._damaged = False
        self.reset()

    def reset(self) -> None:
        """No kernel is using it. Calls so far go unanswered."""
        self.close()
        # A link of 0 ends a list, so the link to packet 0 carries a tag.
        links = [0, self._mask + 1, *range(1, self._packets)]
        for packet in range(self._packets):
            _HEADER.pack_into(self._memory, self._header(packet), links[packet], 0, 0, 0)
        places = self.address + _HEADERS, self.address + self._payloads, self._doorbell
        _BUFFER.pack_into(self._memory, 0, *places, links[-1], 0, self._mask)

    def close(self) -> None:
        self._epoch = object()
        self._damaged = False
        for state in (self._ready, self._held, self._messages):
            state.clear()

    def collect(self) -> None:
        """Takes the ready list. Its kernel cannot end until `serve` has released the packets."""
        link, newest_first = lib.hs_hsa_take_word(self.address + _READY_TOP), []
        while link:
            packet = link & self._mask
            if packet >= self._packets or packet in self._held:
                self._damaged = True
                break
            self._held.add(packet)
            newest_first.append(packet)
            link = self._words[self._header(packet) // 8]
        self._ready.extend(reversed(newest_first))

    def serve(self, position: int, batch: wire.Batch) -> None:
        """Serves what was collected, which the launch at `position` sent."""
        if self._damaged:
            self._damaged = False
            self._abort(position, batch, "it damaged the list of hostcall packets")
        while self._ready and not batch.full:
            packet = self._ready.popleft()
            _, mask, service, _ = _HEADER.unpack_from(self._memory, self._header(packet))
            first = self._payloads + packet * _LANES * _SLOT
            slots = [first + lane * _SLOT for lane in wire.lanes(mask)]
            if service == CALL_SERVICE and slots:
                self._call(packet, slots, position, batch)
                continue
            for slot in slots:
                if service == _PRINTF:
                    self._words[slot // 8] = self._print(slot, position, batch)
                else:
                    self._words[slot // 8] = self._other(service, slot, position, batch)
            self._release(packet)

    def _header(self, packet: int) -> int:
        return _HEADERS + packet * _HEADER.size

    def _release(self, packet: int) -> None:
        self._held.remove(packet)
        lib.hs_hsa_release_flag(self.address + self._header(packet) + _CONTROL, 0)

    def _abort(self, position: int, batch: wire.Batch, reason: str) -> None:
        if self._aborted != position:
            self._aborted = position
            batch.add(Abort(position, reason))

    def _print(self, slot: int, position: int, batch: wire.Batch) -> int:
        """A message comes in pieces of up to seven words. Returns the answer to this one."""
        descriptor = self._words[slot // 8]
        if descriptor & _BEGIN:
            if len(self._messages) >= self._packets * _LANES:  # more than there are work-items
                del self._messages[next(iter(self._messages))]
            self._last_id += 1
            self._messages[self._last_id] = bytearray()
            descriptor = self._last_id << 8 | descriptor & 0xFF & ~_BEGIN
        message = self._messages.get(descriptor >> 8)
        if message is None:
            self._abort(position, batch, "it continued a printf that it had not begun")
            return _FAILED
        if len(message) < wire.MOST_MESSAGE:
            message += self._memory[slot + 8 : slot + 8 + 8 * (descriptor >> 5 & 7)]
        else:
            self._abort(position, batch, f"a printf was cut at {wire.MOST_MESSAGE:,} bytes")
        if not descriptor & _END:
            return descriptor
        del self._messages[descriptor >> 8]
        text = printf.render_message(bytes(message), 8)
        batch.add(Print(position, text, bool(message and message[0] & 1)))
        return len(text)

    def _other(self, service: int, slot: int, position: int, batch: wire.Batch) -> int:
        address, size = self._words[slot // 8 : slot // 8 + 2]
        refusal: str | None
        if service == _MEMORY:
            if not address:
                return self._heap.allocate(size)
            refusal = self._heap.free(address)
        elif service == _FUNCTION_CALL:
            refusal = "it asked to run a host function by address (hostcall service 1); use hs_call"
        else:
            refusal = f"it asked for hostcall service {service}, which hsastream does not have"
        if refusal:
            self._abort(position, batch, refusal)
        return 0

    def _call(self, packet: int, slots: list[int], position: int, batch: wire.Batch) -> None:
        waiting = set(slots)
        for slot in slots:
            opcode, count, *words = _CALL.unpack_from(self._memory, slot)
            answer = partial(self._answer, self._epoch, packet, waiting, slot)
            batch.add(Call(position, opcode, tuple(words[:count]), answer))

    def _answer(self, epoch: object, packet: int, waiting: set[int], slot: int, value: int) -> None:
        if epoch is self._epoch and slot in waiting:
            self._words[slot // 8] = value
            waiting.remove(slot)
            if not waiting:
                self._release(packet)
