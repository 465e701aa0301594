"""A stand-in for the CUDA driver, and a rig that runs the native engine on it."""

import os
import threading
import time
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import count, pairwise

from hsastream.abi.packet import MAY_WAIT, dispatch_template
from hsastream.native._cuda import ffi, lib
from hsastream.rpc.mailbox import mailbox_bytes
from tests.rings import ONE_ITEM, BareRing

INVALID_VALUE, NOT_READY, ILLEGAL_ADDRESS, MISALIGNED_ADDRESS = 1, 600, 700, 716
MARK, PLACEHOLDER = 101, 102  # functions
TRIAL, IDLE = 3, 9  # streams
LEAST_WINDOW, MOST_QUEUED = 16, 256
REFUSED = 1 << 30  # as a kernel's argument

# A fake kernel takes as long as Python lets it, so tests replace the time that was measured. Most
# also look at many batches while the device stands still, for which they lift the window.
PROBES = """
#include "cuda/engine.h"
uint64_t *duration(hs_cuda_engine *engine, uint64_t function) {
    return &hs_duration_of(engine, function)->nanoseconds;
}
void lift_window(hs_cuda_channel *channel) { channel->demanded = HS_NEVER; }
"""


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

    def __init__(self):
        self.queued, self.ran = defaultdict(list), defaultdict(list)  # kernels, by stream
        self.graphs, self.executables, self.events = {}, {}, {}
        self.edges, self.functions = set(), {}  # of nodes
        self.stores = defaultdict(list)  # the positions that end batches, by stream
        self.in_flight, self.users = set(), defaultdict(set)  # executables, and their streams
        self.misused = False  # whether one was changed or launched while in flight
        self.calls = Counter()
        self.stores_halted = set()  # the streams whose own stores do not run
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
        return ffi.cast("int *", node.extra[1])[0]

    def cuCtxSetCurrent(self, context):
        return 0

    cuCtxPushCurrent_v2 = cuCtxPopCurrent_v2 = cuCtxSetCurrent

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuLaunchKernel(self, *arguments):
        function, *_, stream, parameters, extra = arguments
        if number(function) == MARK:
            self.calls["marking kernels"] += 1
            words = (ffi.cast("uint64_t *", parameters[index])[0] for index in range(2))
            return self._queue(stream, partial(store, "uint64_t", *words))
        argument = ffi.cast("int *", extra[1])[0]
        return INVALID_VALUE if argument == REFUSED else self._queue(stream, argument)

    def cuStreamWriteValue64_v2(self, stream, address, value, flags):
        def run():
            return number(stream) not in self.stores_halted and store("uint64_t", address, value)

        status = self.store_status or self._queue(stream, run)
        self.stores[number(stream)].append(value)
        return status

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
        self.edges |= {(number(after[i]), number(node[0])) for i in range(dependencies)}
        self.functions[number(node[0])] = number(launch.function)
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        chain = dict(self.graphs[number(graph)])
        if {edge for edge in self.edges if edge[1] in chain} != set(pairwise(chain)):
            return INVALID_VALUE
        return self._handle(self.executables, executable, chain)

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, launch):
        self.misused |= number(executable) in self.in_flight
        self.executables[number(executable)][number(node)] = self._item(launch)
        self.calls["kernels updated"] += 1
        self.calls["functions changed"] += self.functions[number(node)] != number(launch.function)
        self.functions[number(node)] = number(launch.function)
        return self.graph_status

    def cuGraphLaunch(self, executable, stream):
        chain = self.executables[handle := number(executable)]
        self.calls["graphs launched"] += 1
        self.misused |= handle in self.in_flight
        self.in_flight.add(handle)
        self.users[handle].add(number(stream))
        return self._queue(stream, *chain.values(), partial(self.in_flight.discard, handle))

    def cuGraphExecDestroy(self, executable):
        del self.executables[number(executable)]
        return 0

    def cuGraphDestroy(self, graph):
        del self.graphs[number(graph)]
        return 0


def image(argument, function=1):
    """A launch. On cuda the packet's private size is that of the parameters."""
    template = dispatch_template(function, argument.to_bytes(4, "little"), private_segment=4)
    return bytes(template.with_geometry(ONE_ITEM))


def may_wait(launch):
    at = 48  # hs_packet.flags
    return launch[:at] + bytes([launch[at] | MAY_WAIT]) + launch[at + 1 :]


class Rig:
    """An engine with rings on streams 1 and 2, and one on which kernels are first tried."""

    def __init__(self, probes):
        self.driver, self.wake_fd, self._probes = FakeDriver(), os.eventfd(0), probes
        setup = ffi.new("hs_cuda_setup *")
        setup.mark, setup.placeholder = (ffi.cast("void *", f) for f in (MARK, PLACEHOLDER))
        self._kept, self.channels, self.replays = [], {}, []
        for name, field in ffi.typeof("hs_cuda_driver").fields:
            if hasattr(self.driver, name):
                self._kept.append(ffi.callback(field.type, getattr(self.driver, name)))
                setattr(setup.driver, name, self._kept[-1])
        self.engine = lib.hs_cuda_start(setup)
        lib.hs_cuda_build_graphs(self.engine, ffi.cast("void *", IDLE))
        self.driver.allow(IDLE, len(self.driver.queued[IDLE]))
        self.driver.calls.clear()
        self.rings = {stream: self._ring(stream) for stream in (1, 2, TRIAL)}

    def _ring(self, stream):
        slab, mark, box = (ffi.new("char[]", size) for size in (65536, 16, mailbox_bytes()))
        self._kept += (slab, mark, box)
        ring = BareRing(1024, number(slab), len(slab), self.wake_fd)
        self.channels[stream] = lib.hs_cuda_attach(
            self.engine, ring.address, ffi.cast("void *", stream), number(mark), number(box), False
        )
        return ring

    def launch(self, stream, argument=0):
        return self.rings[stream].submit(image(argument))

    def large_copy(self, stream):
        return self.rings[stream].copy(1 << 30, 1 << 31, 1 << 20)

    def duration(self, function):
        return self._probes.duration(number(self.engine), function).contents

    def lift_windows(self):
        for channel in self.channels.values():
            self._probes.lift_window(number(channel))

    def learn(self, *functions, nanoseconds=1):
        """Runs each kernel, and has it seem to have taken this long until it next completes."""
        for function in functions:
            self.finish(TRIAL, self.rings[TRIAL].submit(image(0, function)))
            self.duration(function).value = nanoseconds

    def publish(self, stream, launches, observed=()):
        """The thread finds them all at once. Returns the last position."""
        ring = self.rings[stream]
        for launch in launches:
            position = ring.write(launch)
            assert position
            ring.observe(position, position in observed)
        return ring.publish(position)

    def backlog(self, stream, arguments, observed=()):
        """Launches of a short kernel."""
        self.learn(1)
        return self.publish(stream, map(image, arguments), observed)

    def ends(self, stream, last):
        """The positions at which the stream's batches end, once the driver has all up to `last`."""
        eventually(lambda: last in self.driver.stores[stream])
        return self.driver.stores[stream]

    def finish(self, stream, position):
        self.driver.allow(stream, position)
        eventually(lambda: self.completed(stream) == position)

    def let_it_look(self):
        """Returns once the thread has made a whole pass over the channels."""
        for _ in range(2):
            self.finish(TRIAL, self.rings[TRIAL].submit(image(0, PLACEHOLDER)))

    def completed(self, stream):
        return self.rings[stream].completed()

    def close(self):
        lib.hs_cuda_stop(self.engine)
        for replay in self.replays:
            lib.hs_cuda_release_replay(self.engine, replay.native)
        lib.hs_cuda_destroy(self.engine)
        for ring in self.rings.values():
            ring.destroy()
        os.close(self.wake_fd)
