"""The native thread, over a fake driver whose streams move only when a test says so."""

import ctypes
import os
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest.mock import Mock

import pytest

from hsastream.backends.base import Step
from hsastream.backends.cuda.replay import CudaReplay, direct_edges
from hsastream.native._cuda import ffi, lib
from tests.backends.cuda.fake_cuda import (
    ILLEGAL_ADDRESS,
    INVALID_VALUE,
    LEAST_WINDOW,
    MISALIGNED_ADDRESS,
    MOST_QUEUED,
    NOT_READY,
    PLACEHOLDER,
    PROBES,
    REFUSED,
    Rig,
    eventually,
    image,
    may_wait,
)
from tests.rings import BareRing, probe


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    probes = probe(PROBES, tmp_path_factory.mktemp("probe"))
    probes.duration.argtypes = ctypes.c_void_p, ctypes.c_uint64
    probes.duration.restype = ctypes.POINTER(ctypes.c_uint64)
    probes.lift_window.argtypes = (ctypes.c_void_p,)
    return probes


@pytest.fixture
def windowed(probes):
    rig = Rig(probes)
    yield rig
    rig.close()
    assert not rig.driver.graphs and not rig.driver.executables and not rig.driver.events


@pytest.fixture
def rig(windowed):
    windowed.lift_windows()
    return windowed


def test_the_driver_gets_a_window_of_packets_however_short_they_were_last_time(windowed):
    rig = windowed
    for turn in range(2):
        last = rig.backlog(1, range(500))
        rig.let_it_look()
        assert LEAST_WINDOW <= len(rig.driver.queued[1]) - 500 * turn < 2 * LEAST_WINDOW
        rig.finish(1, last)


def test_what_another_library_must_follow_goes_past_the_window_with_all_that_it_awaits(windowed):
    rig = windowed
    rig.rings[2].follow(rig.rings[1], rig.backlog(1, range(100), observed=range(101)))
    position = rig.launch(2)
    rig.let_it_look()
    assert (len(rig.driver.queued[1]), len(rig.driver.queued[2])) == (LEAST_WINDOW, 0)
    eventually(lambda: lib.hs_cuda_hand_over(rig.channels[2], position))
    assert len(rig.driver.queued[1]) == 100


def test_a_lone_launch_goes_as_a_graph_only_to_an_idle_stream(rig):
    rig.ends(1, rig.launch(1, 7))
    assert rig.driver.calls["graphs launched"] == 1
    rig.finish(1, rig.ends(1, rig.launch(1, 8))[-1])
    assert (rig.driver.ran[1], rig.driver.calls["graphs launched"]) == ([7, 8], 1)


@pytest.mark.parametrize("launches", [3, 7, 20, 33, 103])
def test_a_backlog_goes_out_in_batches_and_the_last_needs_no_more_to_come(rig, launches):
    rig.backlog(1, range(launches))
    assert len(rig.ends(1, launches)) <= min(launches - 1, 6)
    rig.finish(1, launches)
    assert rig.driver.ran[1] == list(range(launches))


def test_an_observed_packet_ends_its_batch_and_completes_without_later_ones(rig):
    observed = [1, 2, 9, 40, 41, 77, 150]
    rig.backlog(1, range(160), observed)
    assert set(observed) < set(ends := rig.ends(1, 160)) and len(ends) < 30
    for position in observed:
        rig.rings[1].wake_at(position)
        rig.driver.allow(1, position)
        assert select.select([rig.wake_fd], [], [], 20)[0]
        os.eventfd_read(rig.wake_fd)
        assert rig.completed(1) == position


def test_a_packet_is_observed_unless_said_otherwise_even_in_a_reused_slot(rig):
    rig.finish(1, rig.backlog(1, range(1024)))
    rig.learn(1)
    for argument in range(40):
        last = rig.rings[1].write(image(argument))
    rig.rings[1].publish(last)
    assert rig.ends(1, last)[-40:] == list(range(1025, 1065))


def test_nothing_in_a_batch_completes_before_the_streams_store(rig):
    rig.backlog(1, range(32))
    assert rig.ends(1, 32) == [32]
    rig.driver.stores_halted.add(1)
    rig.driver.allow(1, 32)
    rig.let_it_look()
    assert (len(rig.driver.ran[1]), rig.completed(1)) == (32, 0)
    rig.driver.stores_halted.clear()
    rig.finish(1, 32)


@pytest.mark.parametrize("kind", ["may wait", "unknown", "long"])
def test_a_kernel_that_could_take_long_never_joins_earlier_ones(rig, kind):
    rig.learn(1, 2)
    rig.learn(3, nanoseconds=10**6)
    odd = {"may wait": may_wait(image(0, 2)), "unknown": image(0, 4), "long": image(0, 3)}
    places = 2, 11, 12, 50, 100
    rig.publish(1, [odd[kind] if position in places else image(0) for position in range(1, 101)])
    assert {place - 1 for place in places} < set(ends := rig.ends(1, 100)) and len(ends) < 30


def test_a_batch_is_short_even_if_it_has_room_for_more(rig):
    rig.learn(1, nanoseconds=150_000)
    rig.publish(1, map(image, range(64)))
    assert max(end - start for start, end in pairwise([0, *rig.ends(1, 64)])) == 3


def test_a_kernel_that_was_seen_to_be_long_stops_joining(rig):
    rig.learn(1)
    rig.ends(1, rig.launch(1))
    time.sleep(0.002)  # the least that it has taken
    rig.finish(1, 1)
    rig.publish(1, map(image, range(40)))
    assert rig.ends(1, 41) == list(range(1, 42))


def test_a_wait_makes_its_position_observed(rig):
    rig.learn(1)
    for position in range(1, 65):
        rig.rings[1].write(image(position))
        rig.rings[1].observe(position, False)
    rig.rings[2].follow(rig.rings[1], 21)
    rig.rings[1].publish(64)
    assert 21 in rig.ends(1, 64) and 20 not in rig.ends(1, 64)
    rig.driver.allow(1, 21)
    eventually(lambda: rig.completed(2) == 1)
    assert rig.completed(1) == 21


def test_a_loop_of_several_functions_comes_to_change_only_arguments(rig):
    functions, expected = [11, 12, 13, 14, 15], []
    for turn in range(6):
        if turn == 3:
            assert rig.driver.calls["functions changed"]
            rig.driver.calls.clear()
        rig.learn(*functions)
        arguments = [turn if index == 70 else 0 for index in range(160)]
        last = rig.publish(1, [image(a, functions[i % 5]) for i, a in enumerate(arguments)])
        rig.ends(1, last)
        rig.finish(1, last)
        expected += arguments
    assert rig.driver.ran[1] == expected
    assert rig.driver.calls["graphs launched"] and not rig.driver.calls["functions changed"]
    assert rig.driver.calls["kernels updated"] == 3


def test_channels_share_graphs_but_never_one_in_flight(rig):
    built, pairs = set(rig.driver.executables), range(2, 81, 2)  # more than there are graphs for
    for turn, streams in enumerate([(1, 2), (2, 1)], 1):
        for stream in streams:
            observed = [80 * (turn - 1) + position for position in pairs]
            rig.ends(stream, rig.backlog(stream, range(100 * stream, 100 * stream + 80), observed))
        for stream in streams:
            rig.finish(stream, 80 * turn)
    assert (rig.driver.ran[1], rig.driver.ran[2]) == (
        [*range(100, 180)] * 2,
        [*range(200, 280)] * 2,
    )
    assert any(users >= {1, 2} for users in rig.driver.users.values())
    assert not rig.driver.misused and set(rig.driver.executables) == built


def test_what_the_driver_will_not_have_in_a_graph_goes_alone(rig):
    rig.driver.graph_status = INVALID_VALUE
    rig.driver.allow(1, 70)
    rig.backlog(1, range(70))
    eventually(lambda: rig.completed(1) == 70)
    assert rig.driver.ran[1] == list(range(70))
    assert not rig.driver.calls["graphs launched"]


def test_a_full_ring_neither_floods_its_stream_nor_holds_up_another(rig):
    rig.backlog(1, range(1024))
    eventually(lambda: len(rig.driver.queued[1]) >= MOST_QUEUED)
    rig.driver.allow(2, rig.launch(2))
    eventually(lambda: rig.completed(2) == 1)
    assert len(rig.driver.queued[1]) == MOST_QUEUED
    rig.driver.allow(1, 1024)
    eventually(lambda: rig.completed(1) == 1024)
    assert rig.driver.ran[1] == list(range(1024))


def test_a_wait_follows_what_it_waits_for_into_the_driver_and_waits_for_no_more(rig):
    rig.backlog(1, range(640), observed=range(641))
    rig.rings[2].follow(rig.rings[1], 600)
    rig.driver.allow(1, 96)
    eventually(lambda: len(rig.driver.queued[1]) == 96 + MOST_QUEUED)
    assert not rig.driver.calls["waits"]
    rig.driver.allow(1, 599)
    eventually(lambda: rig.driver.calls["waits"] and rig.completed(1) == 599)
    assert rig.completed(2) == 0
    rig.driver.allow(1, 600)
    eventually(lambda: rig.completed(2) == 1)
    assert rig.completed(1) == 600


@pytest.mark.parametrize("good", [0, 1, 31, 32, 33])
def test_a_fault_halts_every_ring_just_before_its_observed_launch(rig, good):
    rig.ends(1, rig.backlog(1, range(35), observed=range(36)))
    rig.driver.allow(1, good)
    rig.driver.status = ILLEGAL_ADDRESS
    eventually(lambda: all(map(BareRing.halted, rig.rings.values())))
    assert lib.hs_cuda_failed(rig.engine).status == ILLEGAL_ADDRESS
    assert (rig.completed(1), lib.hs_cuda_uncertain(rig.channels[1])) == (good, 0)
    assert not lib.hs_cuda_pause(rig.engine)


@pytest.mark.parametrize("ran", [32, 40, 48])
def test_a_fault_lists_just_its_batch_even_if_the_kernels_run_past_it(rig, ran):
    rig.backlog(1, range(100), observed=[32, 48])
    assert rig.ends(1, 100)[:2] == [32, 48]
    rig.driver.allow(1, 32)
    rig.driver.stores_halted.add(1)
    rig.driver.allow(1, ran)
    rig.driver.status = MISALIGNED_ADDRESS
    eventually(rig.rings[1].halted)
    assert (rig.completed(1), lib.hs_cuda_uncertain(rig.channels[1])) == (32, 15)


@pytest.mark.parametrize(("nanoseconds", "batch"), [(1, range(65, 129)), (10**6, range(101, 102))])
def test_a_fault_lists_its_batch_when_no_packet_near_it_is_observed(rig, nanoseconds, batch):
    rig.learn(1, nanoseconds=nanoseconds)
    rig.ends(1, rig.publish(1, map(image, range(200)), observed=[200]))
    rig.driver.allow(1, 100)
    rig.driver.status = MISALIGNED_ADDRESS
    eventually(rig.rings[1].halted)
    first = rig.completed(1) + 1
    assert range(first, first + 1 + lib.hs_cuda_uncertain(rig.channels[1])) == batch


def test_no_stream_is_made_to_wait_for_a_mark_that_the_driver_refused(rig):
    rig.learn(1)
    rig.driver.store_status = INVALID_VALUE
    rig.publish(1, map(image, range(32)))
    eventually(rig.rings[1].halted)
    assert not lib.hs_cuda_hold(rig.channels[1], ffi.cast("void *", 7), 32)


def test_large_copies_are_followed_and_complete_without_a_kernel(rig):
    foreign = ffi.cast("void *", 7)
    first, _ = rig.large_copy(1), rig.large_copy(1)
    rig.rings[2].follow(rig.rings[1], first)
    rig.large_copy(2)
    eventually(lambda: len(rig.driver.queued[1]) == 2 and rig.driver.queued[2])
    assert lib.hs_cuda_hold(rig.channels[1], foreign, first)
    rig.driver.allow(2, 1)
    assert not rig.driver.ran[2] and rig.driver.cuStreamQuery(foreign) == NOT_READY
    rig.driver.allow(1, 1)
    eventually(lambda: rig.completed(2) == 2)
    assert (rig.completed(1), rig.driver.cuStreamQuery(foreign)) == (1, 0)
    assert not rig.driver.calls["marking kernels"]


@pytest.mark.parametrize("stream", [1, 2])
@pytest.mark.parametrize("launches", [1, 8])
def test_a_fault_after_a_large_copy_is_not_put_down_to_the_copy(rig, stream, launches):
    copy = rig.large_copy(1)
    if stream == 2:
        rig.rings[2].follow(rig.rings[1], copy)
    for _ in range(launches):
        rig.launch(stream)
    eventually(lambda: len(rig.driver.queued[1] + rig.driver.queued[2]) == 1 + launches)
    rig.driver.event_status = ILLEGAL_ADDRESS  # the fault comes before the thread next looks
    rig.driver.allow(1, 1)
    rig.driver.status = ILLEGAL_ADDRESS
    eventually(lambda: all(map(BareRing.halted, rig.rings.values())))
    assert (rig.completed(1), rig.completed(stream)) == (1, 1)
    assert not lib.hs_cuda_uncertain(rig.channels[stream])


def test_a_refused_launch_is_among_the_candidates(rig):
    rig.backlog(1, [0, 0, REFUSED], observed=range(4))
    eventually(rig.rings[1].halted)
    assert (rig.completed(1), lib.hs_cuda_uncertain(rig.channels[1])) == (0, 2)


def test_a_pause_waits_for_a_long_kernel_and_lets_other_streams_run(rig):
    rig.ends(1, rig.backlog(1, range(4)))
    assert rig.driver.calls["graphs launched"]
    rig.driver.allow(2, 1000)
    asking = threading.Event()
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(lambda: asking.set() or lib.hs_cuda_pause(rig.engine))
        try:
            asking.wait()
            for _ in range(20):
                position = rig.launch(2)
                eventually(lambda position=position: rig.completed(2) == position)
            assert not paused.done()
        finally:
            rig.driver.allow(1, 4)
        assert paused.result()
    assert rig.completed(1) == 4
    assert set(rig.driver.functions.values()) == {PLACEHOLDER}  # so a module can be unloaded
    rig.launch(2)
    lib.hs_cuda_resume(rig.engine)
    eventually(lambda: rig.completed(2) == 21)


class Chain:
    """A user's graph of kernels with these arguments."""

    def __init__(self, rig, arguments):
        entry = Mock()
        steps = [
            Step(entry, image(argument), tuple(range(index))[-3:])
            for index, argument in enumerate(arguments)
        ]
        self._rig, self._replay = rig, CudaReplay(Mock(), steps)
        rig.replays.append(self._replay)

    def launch(self, stream):
        return self._rig.rings[stream].submit(self._replay.image(b""))


def test_a_replay_goes_step_by_step_until_the_device_has_been_idle(rig):
    chain, built = Chain(rig, range(1000)), len(rig.driver.executables)
    rig.launch(1)
    eventually(lambda: rig.driver.queued[1])
    chain.launch(2)
    eventually(lambda: len(rig.driver.queued[2]) == 256)
    rig.driver.allow(2, 999)
    eventually(lambda: len(rig.driver.queued[2]) == 1000)
    assert not rig.completed(2)
    rig.driver.allow(2, 2000)
    eventually(lambda: rig.completed(2) == 1)
    assert len(rig.driver.executables) == built
    rig.driver.allow(1, 1)
    eventually(lambda: rig.completed(1))
    rig.driver.calls.clear()
    chain.launch(2)
    eventually(lambda: rig.completed(2) == 2)
    assert rig.driver.ran[2] == [*range(1000)] * 2
    assert rig.driver.calls["graphs launched"] == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_a_replay_in_flight_is_shared_only_with_a_stream_that_waits_for_it(rig, ordered):
    chain = Chain(rig, range(5))
    position = chain.launch(1)
    eventually(lambda: rig.driver.queued[1])
    if ordered:
        rig.rings[2].follow(rig.rings[1], position)
    chain.launch(2)
    eventually(lambda: len(rig.driver.queued[2]) == 5)
    assert rig.driver.calls["graphs launched"] == 1 + ordered


def test_a_foreign_stream_is_held_only_for_what_the_driver_has(rig):
    foreign = ffi.cast("void *", 7)
    rig.backlog(1, range(1000), observed=range(1001))
    eventually(lambda: len(rig.driver.queued[1]) == MOST_QUEUED)
    assert not lib.hs_cuda_hold(rig.channels[1], foreign, 1000)
    assert lib.hs_cuda_hold(rig.channels[1], foreign, 40)
    rig.driver.allow(1, 39)
    assert rig.driver.cuStreamQuery(foreign) == NOT_READY
    rig.driver.allow(1, 40)
    assert rig.driver.cuStreamQuery(foreign) == 0


def test_only_the_edges_that_no_others_imply_are_kept():
    after = [(), (), (0, 1), (0, 1, 2), (0,), (1, 3, 4)]
    assert list(direct_edges(after)) == [[], [], [1, 0], [2], [0], [4, 3]]
