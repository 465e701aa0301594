"""The native thread, over a fake driver whose streams move only when a test says so."""

import os
import select
import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count, pairwise
from unittest.mock import Mock

import pytest

from hsastream.abi.packet import dispatch_template
from hsastream.backends.base import Step
from hsastream.backends.cuda.replay import CudaReplay, direct_edges
from hsastream.native._cuda import ffi, lib
from hsastream.rpc.mailbox import mailbox_bytes
from tests.rings import ONE_ITEM, BareRing

INVALID_VALUE, NOT_READY, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS = 1, 600, 700, 716
MARK_FIRST, MARK_NEXT = 101, 102
IDLE = 9  # a stream
REFUSED = 1 << 30  # as a kernel's argument


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def store(ctype, address, value):
    ffi.cast(f"{ctype} *", address)[0] = value


class FakeDriver:
    """A stream is a queue of kernels (each its argument) and of actions that may refuse to run."""

    refuses_early_edges = False

    def __init__(self):
        self.queued, self.ran = defaultdict(list), defaultdict(list)  # kernels, by stream
        self.graphs, self.executables, self.events = {}, {}, {}
        self.edges = {}  # whether the second node may start before the first has ended
        self.calls = Counter()
        self.stores_halted = False  # those of the streams, and not of kernels
        self.status = self.graph_status = self.event_status = self.store_status = 0
        self._pending, self._allowed = defaultdict(deque), defaultdict(int)
        self._handles, self._lock = count(1), threading.RLock()

    def allow(self, stream, kernels):
        """Lets the stream run until it has finished this many."""
        with self._lock:
            self._allowed[stream] = kernels
            while any(map(self._step, self._pending)):
                pass

    def _step(self, stream):
        if not (pending := self._pending[stream]):
            return False
        if callable(pending[0]):
            if pending[0]() is False:
                return False
        elif len(self.ran[stream]) < self._allowed[stream]:
            self.ran[stream].append(pending[0])
        else:
            return False
        pending.popleft()
        return True

    def _queue(self, stream, *items):
        with self._lock:
            self._pending[stream := number(stream)] += items
            self.queued[stream] += [item for item in items if not callable(item)]
            self.allow(stream, self._allowed[stream])
        return self.status

    def _handle(self, table, out, value):
        out[0] = ffi.cast("void *", handle := next(self._handles))
        table[handle] = value
        return 0

    def _item(self, node):
        if ctype := {MARK_FIRST: "uint64_t", MARK_NEXT: "uint8_t"}.get(number(node.function)):
            return partial(store, ctype, *ffi.cast("uint64_t *", node.extra[1])[0:2])
        return ffi.cast("int *", node.extra[1])[0]

    def cuCtxSetCurrent(self, context):
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuLaunchKernel(self, *arguments):
        function, *_, stream, parameters, extra = arguments
        if number(function) == MARK_FIRST:
            self.calls["marking kernels"] += 1
            words = (ffi.cast("uint64_t *", parameters[index])[0] for index in range(2))
            return self._queue(stream, partial(store, "uint64_t", *words))
        argument = ffi.cast("int *", extra[1])[0]
        return INVALID_VALUE if argument == REFUSED else self._queue(stream, argument)

    def cuStreamWriteValue64_v2(self, stream, address, value, flags):
        return self.store_status or self._queue(
            stream, lambda: not self.stores_halted and store("uint64_t", address, value)
        )

    def cuStreamWaitValue64_v2(self, stream, address, value, flags):
        self.calls["waits"] += 1
        return self._queue(stream, lambda: ffi.cast("uint64_t *", address)[0] >= value)

    def cuPointerGetAttribute(self, value, attribute, address):
        return 0

    def cuMemcpyAsync(self, target, source, size, stream):
        return self._queue(stream, "copy")

    def cuEventCreate(self, event, flags):
        return self._handle(self.events, event, None)

    def cuEventRecord(self, event, stream):
        reached = self.events[number(event)] = threading.Event()
        return self._queue(stream, reached.set)

    def cuEventQuery(self, event):
        return self.event_status or (0 if self.events[number(event)].is_set() else NOT_READY)

    def cuStreamWaitEvent(self, stream, event, flags):
        return self._queue(stream, self.events[number(event)].is_set)

    def cuEventDestroy_v2(self, event):
        del self.events[number(event)]
        return 0

    def cuStreamQuery(self, stream):
        with self._lock:
            return self.status or (NOT_READY if self._pending[number(stream)] else 0)

    def cuGraphCreate(self, graph, flags):
        return self._handle(self.graphs, graph, {})

    def cuGraphAddKernelNode_v2(self, node, graph, after, dependencies, launch):
        self._handle(self.graphs[number(graph)], node, self._item(launch))
        self.edges |= {(number(after[i]), number(node[0])): False for i in range(dependencies)}
        return 0

    def cuGraphAddDependencies_v2(self, graph, sources, targets, edges, count):
        for i in range(count):
            if edges[i].from_port and self.refuses_early_edges:
                return INVALID_VALUE
            self.edges[number(sources[i]), number(targets[i])] = bool(edges[i].from_port)
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        chain = dict(self.graphs[number(graph)])
        if {edge for edge in self.edges if edge[1] in chain} != set(pairwise(chain)):
            return INVALID_VALUE
        return self._handle(self.executables, executable, chain)

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, launch):
        item = self.executables[number(executable)][number(node)] = self._item(launch)
        self.calls["kernels updated"] += not callable(item)
        return self.graph_status

    def cuGraphLaunch(self, executable, stream):
        chain = self.executables[number(executable)]
        self.calls["graphs launched"] += 1
        self.calls["early marks"] += sum(self.edges[edge] for edge in pairwise(chain))
        return self._queue(stream, *chain.values())

    def cuGraphExecDestroy(self, executable):
        del self.executables[number(executable)]
        return 0

    def cuGraphDestroy(self, graph):
        del self.graphs[number(graph)]
        return 0


def image(argument):
    """A launch of kernel 1. On cuda the packet's private size is that of the parameters."""
    template = dispatch_template(1, argument.to_bytes(4, "little"), private_segment=4)
    return bytes(template.with_geometry(ONE_ITEM))


class Rig:
    """An engine with two rings, on streams 1 and 2."""

    def __init__(self, early_marks=False):
        self.driver, self.wake_fd = FakeDriver(), os.eventfd(0)
        setup = ffi.new("hs_cuda_setup *", {"early_marks": early_marks})
        setup.mark_first, setup.mark_next = (ffi.cast("void *", f) for f in (MARK_FIRST, MARK_NEXT))
        self._kept, self.channels, self._graphs, self.replays = [], {}, [], []
        for name, field in ffi.typeof("hs_cuda_driver").fields:
            if hasattr(self.driver, name):
                self._kept.append(ffi.callback(field.type, getattr(self.driver, name)))
                setattr(setup.driver, name, self._kept[-1])
        self.engine = lib.hs_cuda_start(setup)
        self.rings = {stream: self._ring(stream) for stream in (1, 2)}

    def _ring(self, stream):
        slab, mark, box = (ffi.new("char[]", size) for size in (65536, 16, mailbox_bytes()))
        self._kept += (slab, mark, box)
        ring = BareRing(1024, number(slab), len(slab), self.wake_fd)
        idle = ffi.cast("void *", IDLE)
        self._graphs.append(graphs := lib.hs_cuda_build_graphs(self.engine, idle, number(mark)))
        self.driver.allow(IDLE, len(self.driver.queued[IDLE]))
        self.driver.calls.clear()
        self.channels[stream] = lib.hs_cuda_attach(
            self.engine, ring.address, ffi.cast("void *", stream), number(mark), number(box), graphs
        )
        return ring

    def launch(self, stream, argument=0):
        return self.rings[stream].submit(image(argument))

    def large_copy(self, stream):
        return self.rings[stream].copy(1 << 30, 1 << 31, 1 << 20)

    def backlog(self, stream, arguments):
        """The thread finds them all at once."""
        assert lib.hs_cuda_pause(self.engine)
        for argument in arguments:
            assert self.launch(stream, argument)
        lib.hs_cuda_resume(self.engine)

    def completed(self, stream):
        return self.rings[stream].completed()

    def close(self):
        lib.hs_cuda_stop(self.engine)
        for graphs in self._graphs:
            lib.hs_cuda_destroy_graphs(self.engine, graphs)
        for replay in self.replays:
            lib.hs_cuda_release_replay(self.engine, replay.native)
        lib.hs_cuda_destroy(self.engine)
        for ring in self.rings.values():
            ring.destroy()
        os.close(self.wake_fd)


@pytest.fixture
def rig():
    rig = Rig()
    yield rig
    rig.close()
    assert not rig.driver.graphs and not rig.driver.executables and not rig.driver.events


def test_a_lone_launch_needs_no_graph(rig):
    rig.driver.allow(1, rig.launch(1))
    eventually(lambda: rig.completed(1) == 1)
    assert not rig.driver.calls["graphs launched"]


def test_a_position_completes_without_the_ones_after_it_in_its_batch(rig):
    rig.backlog(1, range(103))
    for position in range(1, 104):
        rig.rings[1].wake_at(position)
        rig.driver.allow(1, position)
        assert select.select([rig.wake_fd], [], [], 20)[0]
        os.eventfd_read(rig.wake_fd)
        assert rig.completed(1) == position
    assert rig.driver.calls["graphs launched"] == 4


@pytest.mark.parametrize(("early_marks", "refused"), [(False, False), (True, False), (True, True)])
def test_marks_start_early_only_in_a_batch_that_has_run_before(monkeypatch, early_marks, refused):
    monkeypatch.setattr(FakeDriver, "refuses_early_edges", refused)
    same, other = [*range(32)], [*range(31), 99]
    arguments = same * 6 + other + same[:16]
    with closing(Rig(early_marks)) as rig:
        rig.backlog(1, arguments)
        eventually(lambda: len(rig.driver.queued[1]) == 128)
        assert not rig.driver.calls["early marks"]
        rig.driver.allow(1, len(arguments))
        eventually(lambda: rig.completed(1) == len(arguments))
        assert rig.driver.ran[1] == arguments
        assert rig.driver.calls["early marks"] == 2 * 31 * (early_marks and not refused)
        assert rig.driver.calls["graphs launched"] == 8


def test_graphs_are_reused_and_only_their_changes_are_updated(rig):
    arguments = [7 if index in (300, 1000) else 0 for index in range(1024)]
    rig.backlog(1, arguments)
    built = set(rig.driver.executables)
    for done in range(128, 1025, 128):
        eventually(lambda done=done: len(rig.driver.queued[1]) == done)
        rig.driver.allow(1, done)
    assert rig.driver.ran[1] == arguments
    assert set(rig.driver.executables) == built
    assert rig.driver.calls["kernels updated"] == 128 + 3


def test_what_the_driver_will_not_have_in_a_graph_goes_alone(rig):
    rig.driver.graph_status = INVALID_VALUE
    rig.driver.allow(1, 70)
    rig.backlog(1, range(70))
    eventually(lambda: rig.completed(1) == 70)
    assert rig.driver.ran[1] == list(range(70))
    assert not rig.driver.calls["graphs launched"]


def test_a_full_ring_neither_floods_its_stream_nor_holds_up_another(rig):
    rig.backlog(1, range(1024))
    eventually(lambda: len(rig.driver.queued[1]) >= 128)
    rig.driver.allow(2, rig.launch(2))
    eventually(lambda: rig.completed(2) == 1)
    assert len(rig.driver.queued[1]) == 128
    rig.driver.allow(1, 1024)
    eventually(lambda: rig.completed(1) == 1024)
    assert rig.driver.ran[1] == list(range(1024))


def test_a_wait_follows_what_it_waits_for_into_the_driver_and_waits_for_no_more(rig):
    rig.backlog(1, range(640))
    rig.rings[2].follow(rig.rings[1], 600)
    rig.driver.allow(1, 96)
    eventually(lambda: len(rig.driver.queued[1]) == 224)
    assert not rig.driver.calls["waits"]
    rig.driver.allow(1, 599)
    eventually(lambda: rig.driver.calls["waits"] and rig.completed(1) == 599)
    assert rig.completed(2) == 0
    rig.driver.allow(1, 600)
    eventually(lambda: rig.completed(2) == 1)
    assert rig.completed(1) == 600


@pytest.mark.parametrize("good", [0, 1, 31, 32, 33])
def test_a_fault_halts_every_ring_just_before_its_launch(rig, good):
    rig.backlog(1, range(35))
    eventually(lambda: len(rig.driver.queued[1]) == 35)
    rig.driver.allow(1, good)
    rig.driver.status = ILLEGAL_ADDRESS
    eventually(lambda: all(map(BareRing.halted, rig.rings.values())))
    assert lib.hs_cuda_failed(rig.engine).status == ILLEGAL_ADDRESS
    assert (rig.completed(1), lib.hs_cuda_uncertain(rig.channels[1])) == (good, 0)
    assert not lib.hs_cuda_pause(rig.engine)


def test_a_fault_that_the_marks_of_a_batch_run_past_fails_its_last_launch(rig):
    rig.driver.stores_halted = True
    rig.backlog(1, range(32))
    eventually(lambda: len(rig.driver.queued[1]) == 32)
    rig.driver.allow(1, 32)
    rig.driver.status = MISALIGNED_ADDRESS
    eventually(rig.rings[1].halted)
    assert (len(rig.driver.ran[1]), rig.completed(1)) == (32, 31)


def test_no_stream_is_made_to_wait_for_a_mark_that_the_driver_refused(rig):
    rig.driver.store_status = INVALID_VALUE
    rig.backlog(1, range(32))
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
    rig.backlog(1, [0, 0, REFUSED])
    eventually(rig.rings[1].halted)
    assert (rig.completed(1), lib.hs_cuda_uncertain(rig.channels[1])) == (0, 2)


def test_a_pause_waits_for_a_long_kernel_and_lets_other_streams_run(rig):
    rig.backlog(1, range(4))
    eventually(lambda: rig.driver.queued[1])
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
    nodes = [item for chain in rig.driver.executables.values() for item in chain.values()]
    assert all(callable(item) or item == 0 for item in nodes)  # so a module can be unloaded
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
        self._rig, self._replay = rig, CudaReplay(None, steps)
        rig.replays.append(self._replay)

    def launch(self, stream):
        return self._rig.rings[stream].submit(self._replay.packet)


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
    rig.backlog(1, range(1000))
    eventually(lambda: len(rig.driver.queued[1]) == 128)
    assert not lib.hs_cuda_hold(rig.channels[1], foreign, 1000)
    assert lib.hs_cuda_hold(rig.channels[1], foreign, 40)
    rig.driver.allow(1, 39)
    assert rig.driver.cuStreamQuery(foreign) == NOT_READY
    rig.driver.allow(1, 40)
    assert rig.driver.cuStreamQuery(foreign) == 0


def test_only_the_edges_that_no_others_imply_are_kept():
    after = [(), (), (0, 1), (0, 1, 2), (0,), (1, 3, 4)]
    assert list(direct_edges(after)) == [[], [], [1, 0], [2], [0], [4, 3]]
