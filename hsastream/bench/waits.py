"""What waiting costs: in delay, in processor time, and to the event loop's timers."""

from __future__ import annotations

import time
from collections.abc import Iterator

from hsastream import Bound, Graph, Stream
from hsastream.bench.chain import Chain
from hsastream.bench.heats import Attempt, Heat, Peer, repeating
from hsastream.bench.racing import Contender
from hsastream.bench.workload import Workload
from hsastream.runtime import loops

MICROSECONDS = (0, 20, 100, 300, 1000, 5000, 10_000)
GRAPH_LENGTH, GRAPH_MICROSECONDS = 58, 5
_ROUND_MICROSECONDS = 40_000
_TIMER_SECONDS = 0.001


def _awaiting(stream: Stream, target: Bound | Graph) -> Contender:
    async def contender(count: int) -> None:
        for _ in range(count):
            await (await stream.launch(target))

    return contender


def _back_to_back(stream: Stream, target: Graph) -> Contender:
    async def contender(count: int) -> None:
        for _ in range(count):
            await stream.launch(target)
        await stream.wait_idle()

    return contender


def _spinning(work: Workload, microseconds: int) -> Contender:
    stream, spin = work.module.device.open_stream(), work.module["spin"]
    ticks = work.ticks(microseconds)

    async def contender(count: int) -> None:
        for _ in range(count):
            await (await stream.launch(spin, ticks, grid=1, block=1))

    return contender


def _blocking(peer: Peer, ticks: int) -> Contender:
    return repeating(peer.spin(ticks), peer.wait)


def _processor_time(contender: Contender) -> Contender:
    async def timed(count: int) -> float:
        start = time.process_time()
        await contender(count)
        return time.process_time() - start

    return timed


def _timer_lateness(beside: Contender | None) -> Contender:
    async def contender(count: int) -> float:
        loop, delays = loops.current(), list[float]()

        async def tick() -> None:
            for _ in range(count):
                due = time.perf_counter() + _TIMER_SECONDS
                await loop.sleep(_TIMER_SECONDS)
                delays.append(max(0, time.perf_counter() - due))

        async def work() -> None:
            while beside is not None and len(delays) < count:
                await beside(1)

        await loop.run_all([tick, work])
        return sum(delays)

    return contender


def _kernel_heat(work: Workload, peer: Peer | None, microseconds: int, count: int) -> Heat:
    contenders = {"hsastream": _spinning(work, microseconds)}
    if peer is not None:
        contenders[f"{peer.name}, blocking"] = Attempt(_blocking, peer, work.ticks(microseconds))
    return Heat(f"Launch and await a kernel of {microseconds:,} µs", contenders, count)


def _graph_heat(work: Workload, peer: Peer | None, count: int) -> Heat:
    ticks = work.ticks(GRAPH_MICROSECONDS)
    chain = Chain(work, GRAPH_LENGTH, ticks)
    graph = chain.graph()
    contenders = {
        "hsastream, back to back": _back_to_back(chain.stream, graph),
        "hsastream, awaiting each": _awaiting(chain.stream, graph),
    }

    def replays(peer: Peer, each: bool) -> Contender:
        return repeating(peer.graph(GRAPH_LENGTH, ticks), peer.wait, each=each)

    if peer is not None:
        contenders[f"{peer.name}, back to back"] = Attempt(replays, peer, False)
        contenders[f"{peer.name}, blocking for each"] = Attempt(replays, peer, True)
    return Heat(f"A graph of {GRAPH_LENGTH} kernels of {GRAPH_MICROSECONDS} µs", contenders, count)


def _long_wait_heat(work: Workload, peer: Peer | None) -> Heat:
    second = 1_000_000
    contenders = {"hsastream": _processor_time(_spinning(work, second))}
    if peer is not None:
        contenders[f"{peer.name}, blocking"] = Attempt(
            lambda: _processor_time(_blocking(peer, work.ticks(second)))
        )
    title = "Processor time in a wait of 1 s (10 ms is 1% of a core)"
    return Heat(title, contenders, 1, most_rounds=2)


def heats(work: Workload, peer: Peer | None, *, quick: bool = False) -> Iterator[Heat]:
    for microseconds in MICROSECONDS:
        count = _ROUND_MICROSECONDS // max(microseconds, 200)
        yield _kernel_heat(work, peer, microseconds, 1 if quick else count)
    yield _graph_heat(work, peer, 1 if quick else 50)
    timers = {"an idle loop": _timer_lateness(None)}
    for microseconds in (20, 300):
        beside = _spinning(work, microseconds)
        timers[f"while awaiting kernels of {microseconds} µs"] = _timer_lateness(beside)
    yield Heat("Lateness of a 1 ms timer", timers, 1 if quick else 30)
    if not quick:
        yield _long_wait_heat(work, peer)
