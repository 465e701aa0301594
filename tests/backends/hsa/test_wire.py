"""The protocols' readers against damaged memory. A `memoryview` raises if one strays outside."""

import random
import struct

import numpy as np
import pytest

from hsastream.backends.hsa.protocols import buffered, hostcall, libc, wire
from hsastream.backends.hsa.protocols.heap import Heap
from hsastream.rpc.requests import Abort, Call, Print


def heap() -> Heap:
    return Heap(lambda size: 0x1000, lambda address: None)


def scribble(rng: random.Random, words: np.ndarray, likely: list[int]) -> None:
    text = np.frombuffer(b"%s%*d%n%%v3hlf%.", np.uint64).tolist()
    words[:] = [rng.choice([*likely, *text, rng.getrandbits(64)]) for _ in words]


def test_hostcall_survives_noise():
    rng, memory, kinds = random.Random(1), np.zeros(hostcall.buffer_bytes(3) // 8, np.uint64), set()
    server = hostcall.Hostcall(memory.ctypes.data, 3, 0, heap())
    for position in range(1, 150):
        scribble(rng, memory, [0, 1, 2, 3, 4, 0xE1, 0xE3, 0x1E2, hostcall.CALL_SERVICE])
        server.collect()
        server.serve(position, batch := wire.Batch())
        for request in batch.requests:
            kinds.add(type(request))
            if isinstance(request, Call):
                request.answer(1)
    assert kinds == {Abort, Call, Print}


def test_an_answer_after_a_reset_is_ignored():
    memory = np.zeros(hostcall.buffer_bytes(2) // 8, np.uint64)
    server = hostcall.Hostcall(memory.ctypes.data, 2, 0, heap())
    memory[4], memory[11:14] = 1, (0, 1, hostcall.CALL_SERVICE | 1 << 32)  # packet 1 is ready
    server.collect()
    server.serve(1, batch := wire.Batch())
    server.reset()
    before = memory.copy()
    batch.requests[0].answer(5)
    assert (memory == before).all()


@pytest.mark.parametrize("entry", [b"1:2:4:8:%d %v3hlf %s", b"0:0:1,%s %d", b"1:1:999999:%s"])
def test_a_printf_buffer_survives_noise(entry):
    rng, memory, kinds = random.Random(2), np.zeros(64, np.uint64), set()
    buffer, formats = buffered.PrintBuffer(memory.ctypes.data, 512), buffered.Formats([entry, b"?"])
    for _ in range(300):
        scribble(rng, memory, [0, 1, 200, 20 << 2, 20 << 2 | 2 | 1 << 32])
        kinds |= {type(request) for request in buffer.read(formats, 1)}
        buffer.reset()
        assert memory[0] == 504 << 32
    assert kinds == ({Abort} if b"999" in entry else {Abort, Print})


@pytest.mark.parametrize(("records", "overflowed"), [(5, False), (6, True)])
def test_overflow_means_no_room_for_another_record(records, overflowed):
    memory = bytearray(64)
    buffer = buffered.PrintBuffer(np.frombuffer(memory).ctypes.data, 64)
    struct.pack_into(f"<II{2 * records}I", memory, 0, 8 * records, 56, *[1, 7] * records)
    requests = list(buffer.read(buffered.Formats([b"1:1:4:%d"]), 1))
    assert requests[:records] == [Print(1, b"7", False)] * records
    assert [type(request) for request in requests[records:]] == [Abort] * overflowed


def test_ports_survive_noise():
    rng, memory, kinds = random.Random(3), np.zeros(libc.buffer_bytes(8, 4) // 8, np.uint64), set()
    ports = libc.Ports(memory.ctypes.data, 8, 4, libc.LLVM_19, heap())
    for position in range(1, 400):
        if position % 10 == 0:
            ports.reset()
        ports.begin(position)
        scribble(rng, memory, list(range(28)) * 3)
        ports.serve(batch := wire.Batch())
        kinds |= {type(request) for request in batch.requests}
    assert kinds == {Abort, Print}
