"""Launches, copies, fills and timestamps."""

import itertools
import random
import time

import numpy as np

from hsastream.abi.packet import EMPTY_PACKET, Geometry
from hsastream.backends.hsa.consumer import SEED_SIZE
from tests.backends.hsa.harness import Gpu, isolated
from tests.rings import address


@isolated()
def test_a_full_ring_of_any_packets_keeps_its_order():
    rng = random.Random(1)
    with Gpu() as gpu:
        ring, log, counts = gpu.ring(), gpu.host(2000), gpu.host(2000)
        expected = []
        for timed_share in (0, 1, 1, 0.5) * 5:
            gate = ring.hold()
            for _ in range(31):
                timed = rng.random() < timed_share
                if rng.random() < 0.3:
                    last = ring.copy(counts[len(expected) :], log, 4, timed)
                else:
                    last = ring.launch("append", log, len(expected), timed=timed)
                    expected.append(len(expected))
            assert ring.launch("append", log, 0) == 0
            gate[0] = 1
            ring.wait(last)
        assert log[1 : log[0] + 1].tolist() == expected
        (copied,) = counts.nonzero()
        assert len(copied) > 50 and (counts[copied] == copied).all()


@isolated()
def test_both_layouts_of_hidden_arguments():
    for version in (4, 5):
        with Gpu(version=version) as gpu:
            ring, out = gpu.ring(), gpu.host(6)
            ring.wait(ring.launch("sizes", out, geometry=Geometry((8, 15, 14), (4, 5, 2), 3)))
            assert out.tolist() == [2, 3, 7, 4, 5, 2]


@isolated()
def test_each_queue_passes_its_own_address():
    with Gpu() as gpu:
        seen = set()
        for ring in (gpu.ring(), gpu.ring()):
            out = gpu.host(2, np.uint64)
            ring.wait(ring.launch("which_queue", out))
            assert out[0] == ring.consumer._hardware
            seen.add(out[0])
        assert len(seen) == 2


@isolated(small_bar=True)
def test_copies_between_all_kinds_of_memory():
    size = 100_003
    with Gpu() as gpu:
        ring = gpu.ring()
        source, middle, result = (gpu.host(size, np.uint8) for _ in range(3))
        source[:] = np.random.default_rng(2).integers(0, 256, size)
        route = [source, gpu.allocate(size, "device"), gpu.allocate(size, "device"), middle, result]
        for start, end in itertools.pairwise(route):
            last = ring.copy(end, start, size)
        ring.wait(last)
        assert (result == source).all()


@isolated(small_bar=True)
def test_fills_of_any_pattern_touch_only_their_range():
    rng = random.Random(3)
    cases = [(1, 1), (3, 5), (4, SEED_SIZE // 4), (12, 100_001), (SEED_SIZE + 1, 3), (1, 900_001)]
    with Gpu() as gpu:
        ring, result = gpu.ring(), gpu.host(2 << 20, np.uint8)
        places = gpu.allocate(result.size, "device"), address(gpu.host(result.size, np.uint8))
        for place, (width, count) in itertools.product(places, cases):
            pattern, size = rng.randbytes(width), width * count
            ring.fill(place, size + 2, b"\xee")
            ring.fill(place + 1, size, pattern)
            ring.wait(ring.copy(result, place, size + 2))
            assert result[: size + 2].tobytes() == b"\xee" + pattern * count + b"\xee"


@isolated()
def test_a_waiting_copy_holds_up_no_other_ring():
    with Gpu() as gpu:
        held, free, data = gpu.ring(), gpu.ring(), gpu.host(3)
        data[0] = 7
        gate = held.hold()
        last = held.copy(data[1:], data, 4)
        free.wait(free.copy(data[2:], data, 4))
        assert data.tolist() == [7, 0, 7]
        gate[0] = 1
        held.wait(last)
        assert data.tolist() == [7, 7, 7]


@isolated()
def test_timestamps_are_ordered_and_on_the_monotonic_scale():
    with Gpu() as gpu:
        ring, log, place = gpu.ring(), gpu.host(4), gpu.allocate(4 * SEED_SIZE, "device")
        before = time.monotonic()
        positions = [
            ring.launch("append", log, 1, timed=True),
            ring.fill(place, 4 * SEED_SIZE, b"ab", timed=True),
            ring.copy(log, place, 8, timed=True),
            ring.submit(EMPTY_PACKET, timed=True),
        ]
        ring.wait(positions[-1])
        after = time.monotonic()
        stamps = [stamp for position in positions for stamp in ring.consumer.times(position)]
        slack = 0.002  # ROCr interpolates between the GPU's clock and the host's
        for earlier, later in itertools.pairwise([before, *stamps, after]):
            assert earlier < later + slack
        assert stamps[0] < stamps[1] and stamps[2] < stamps[3]


@isolated(gpus=2)
def test_two_gpus_and_one_of_them_twice():
    with Gpu(0) as first, Gpu(1) as second, Gpu(0) as again:
        gate = (held := first.ring()).hold()
        for value, gpu in enumerate((first, second, again), 1):
            ring, log, place = gpu.ring(), gpu.host(2), gpu.allocate(8, "device")
            ring.fill(place, 8, b"\0")
            ring.launch("append", place, value)
            ring.wait(ring.copy(log, place, 8))
            assert log.tolist() == [1, value]
        gate[0] = 1
        held.wait(1)
