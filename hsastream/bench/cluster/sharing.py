"""Shares a sweep's rows among workers, and races the fastest of them again."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hsastream import DeviceUnavailable
from hsastream.bench.cluster.messages import Greeting, Snapshot
from hsastream.bench.progress import STAGES, Show, unseen
from hsastream.bench.rows import Row, failed
from hsastream.log import logger
from hsastream.runtime import loops

if TYPE_CHECKING:
    from hsastream.bench.cluster.remote import Remote

FINALISTS = 4
_MOST_IN_A_BATCH = 16


class Crew:
    """The workers that one sweep has left."""

    def __init__(self, workers: Sequence[Remote], parcels: list[Any], limit: float) -> None:
        self.workers, self.parcels, self.limit = list(workers), parcels, limit
        self.complaints: list[str] = []

    async def prepare(self, worker: Remote, wanted: Sequence[object]) -> Greeting | None:
        """None if `wanted` empties first, or if the worker is of no use, and so is dropped."""
        try:
            return await worker.prepare(self.parcels, lambda: wanted)
        except DeviceUnavailable as error:
            self.workers.remove(worker)
            self.complaints.append(str(error))
            if self.workers:
                logger().warning("worker_dropped", reason=str(error))
            return None

    async def wait_for_one(self) -> None:
        """The others join in when they are ready."""
        wanted = [True]

        async def prepare(worker: Remote) -> None:
            if await self.prepare(worker, wanted):
                wanted.clear()

        await loops.current().run_all([partial(prepare, worker) for worker in self.workers])
        if wanted:
            raise DeviceUnavailable("; ".join(dict.fromkeys(self.complaints)))


class _Pass:
    """Takes rows to their end, in batches, whose cases a worker compiles side by side.

    Nothing tells which case broke a batch, so those that it left unfinished are then run alone.
    """

    def __init__(self, crew: Crew, rows: dict[int, Row], show: Show) -> None:
        self._crew, self._rows, self._show = crew, rows, show
        self._waiting = deque(rows)
        self.suspects: set[int] = set()
        self._died_once: set[int] = set()
        self._running: dict[Remote, dict[str, float]] = {}
        self._finished = 0

    async def run(self, workers: Sequence[Remote], size: int | None = None) -> bool:
        """False if the workers ran out first."""
        while self._waiting and (left := [each for each in workers if each in self._crew.workers]):
            await loops.current().run_all([partial(self._work, worker, size) for worker in left])
        return not self._waiting

    async def _work(self, worker: Remote, size: int | None) -> None:
        while self._waiting and (greeting := await self._crew.prepare(worker, self._waiting)):
            share = len(self._waiting) // len(self._crew.workers)
            if batch := self._take(size or min(share, greeting.builders, _MOST_IN_A_BATCH)):
                await self._run_batch(worker, greeting, batch)

    def _take(self, size: int) -> list[int]:
        batch = [self._waiting.popleft()] if self._waiting else []
        while (
            self._waiting
            and len(batch) < size
            and self.suspects.isdisjoint([batch[0], self._waiting[0]])
        ):
            batch.append(self._waiting.popleft())
        return batch

    def _refresh(self) -> None:
        for stage in STAGES:
            running = sum(stages.get(stage, 0) for stages in self._running.values())
            self._show(stage, self._finished + running)

    async def _run_batch(self, worker: Remote, greeting: Greeting, batch: list[int]) -> None:
        rows = {number: self._rows[number] for number in batch}
        earlier = {number: row.result for number, row in rows.items()}

        def tell(snapshot: Snapshot) -> None:
            for row, result in zip(rows.values(), snapshot.results, strict=True):
                row.result = result
            self._running[worker] = snapshot.stages
            self._refresh()

        crew, alone, died = self._crew, len(batch) == 1, False
        try:
            failure = (await worker.run(crew.parcels, earlier, crew.limit, tell)).failure
        except TimeoutError:
            failure = f"TimeoutError: it made no progress for {crew.limit:g} s, the case_timeout"
        except ChildProcessError as error:
            failure, died = f"its worker died twice: {error}", True
        for number, row in rows.items():
            if failure is None or not (row.is_due or (row.result.error and not alone)):
                self._finished += 1
            elif alone and (not died or number in self._died_once):
                row.result = greeting.origin.stamp(failed(row.result, failure))
                self._finished += 1
            else:
                row.result = earlier[number]
                self._died_once.update([number] if alone else [])  # perhaps killed from outside
                self.suspects.add(number)
                self._waiting.append(number)
        self._running.pop(worker, None)
        self._refresh()


async def _race(crew: Crew, worker: Remote, finalists: dict[int, Row]) -> bool:
    """It runs on copies, so the rows keep their samples until there are better ones."""
    for last_try in (False, True):
        copies = {number: Row(row.job, row.params) for number, row in finalists.items()}
        if not await (race := _Pass(crew, copies, unseen)).run([worker], len(copies)):
            return False
        for number, copy in copies.items():
            if error := copy.result.error:
                row = finalists.pop(number)
                row.result = replace(row.result, error=f"in the final race: {error}")
            elif last_try or not race.suspects:  # or else they were not interleaved
                finalists[number].result = copy.result
        if not race.suspects:
            break
    return True


async def _settle(crew: Crew, worker: Remote, model: str, rows: Sequence[Row]) -> bool:
    """Races until the fastest row is one that this worker has timed. False if the worker is lost.

    One race is not always enough, as the finalists may turn out slower than a row that was not one.
    """
    raced: set[int] = set()
    while True:
        results = {number: row.result for number, row in enumerate(rows)}
        ranked = [n for n, each in results.items() if each.device == model and not each.error]
        ranked.sort(key=lambda number: results[number].median)
        if len(ranked) < 2 or ranked[0] in raced:
            return True
        leader = [number for number in ranked if number in raced][:1]
        finalists = [*leader, *(number for number in ranked if number not in raced)][:FINALISTS]
        if not await _race(crew, worker, {number: rows[number] for number in finalists}):
            return False
        raced.update(finalists)


async def share(crew: Crew, rows: Sequence[Row], show: Show) -> bool:
    """Whether there were workers to the end."""
    pending = {number: row for number, row in enumerate(rows) if row.is_due}
    workers = list(crew.workers)
    if not await _Pass(crew, pending, show).run(workers):
        return False
    by_model: dict[str, list[Remote]] = {}
    for worker in workers:
        if worker.greeting is not None:
            by_model.setdefault(worker.greeting.origin.device, []).append(worker)
    unsettled = set(by_model)

    async def settle(model: str) -> None:
        for worker in by_model[model]:
            if await _settle(crew, worker, model, rows):
                return unsettled.remove(model)

    await loops.current().run_all([partial(settle, model) for model in by_model])
    return not unsettled
