"""The Ray actor that has one device to itself."""

import os
import queue
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import ray
import trio

from hsastream import DeviceInfo, open_device
from hsastream.backends import HOST
from hsastream.bench.cluster.devices import VISIBILITY, gpus
from hsastream.bench.cluster.messages import Greeting, Snapshot
from hsastream.bench.origin import Origin
from hsastream.bench.result import Result
from hsastream.bench.rows import Job, Row, builders, is_lost, run_rows

_SNAPSHOT_SECONDS = 0.25  # more often would disturb the launches


class _Batch:
    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.ended, self.steps = rows, threading.Event(), 0
        self.stages: dict[str, float] = {}

    def show(self, stage: str, done: float) -> None:
        self.stages, self.steps = {**self.stages, stage: done}, self.steps + 1


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"


class Worker:
    """The device stays open, on a thread of its own, while Ray's thread tells of its progress."""

    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._greeting: Future[Greeting] | None = None
        self._batches: queue.SimpleQueue[_Batch] = queue.SimpleQueue()
        self._failure: str | None = None
        self._parcel: Any = None
        self._contents: tuple[Job, list[dict[str, Any]]]

    async def _serve(self, greeting: Future[Greeting]) -> None:
        if given := ray.get_gpu_ids():  # Ray sets one variable, which the other could overrule
            os.environ.update(dict.fromkeys(VISIBILITY, str(given[0])))
        backend = HOST if self._backend == HOST else gpus(self._backend)[0].backend
        async with open_device(backend) as device:
            info = DeviceInfo(device.backend, device.index, device.name, device.arch)
            greeting.set_result(Greeting(info, await Origin.of(device), builders()))
            while self._failure is None:
                batch = await trio.to_thread.run_sync(self._batches.get)
                try:
                    await run_rows(device, batch.rows, batch.show)
                    self._failure = "the device was lost" if is_lost(device) else None
                except BaseException as error:  # such as a case's `sys.exit()`
                    self._failure = _describe(error)
                batch.ended.set()
                del batch  # with its buffers

    def _run_thread(self, greeting: Future[Greeting]) -> None:
        try:
            trio.run(self._serve, greeting)
        except BaseException as error:
            if not greeting.done():
                greeting.set_exception(error)
            self._failure = self._failure or _describe(error)

    def prepare(self, parcels: list[Any]) -> Greeting | str:
        """Or why it cannot work. The parcel is in a list, or Ray would fetch it for each call."""
        if self._failure is not None:
            os._exit(1)  # Ray starts another process, and repeats this call there
        if self._greeting is None:
            self._greeting = Future()
            threading.Thread(target=self._run_thread, args=[self._greeting], daemon=True).start()
        try:
            if parcels and parcels[0] != self._parcel:
                self._contents, self._parcel = ray.get(parcels[0]).open(), parcels[0]
            return self._greeting.result()
        except Exception as error:
            return _describe(error)

    def run(self, parcels: list[Any], earlier: Mapping[int, Result]) -> Iterator[Snapshot]:
        """Finishes the rows with these numbers."""
        if isinstance(reason := self.prepare(parcels), str):  # it may have been restarted since
            raise RuntimeError(reason)
        job, params = self._contents
        batch = _Batch([Row(job, params[number], result) for number, result in earlier.items()])
        self._batches.put(batch)
        ended = False
        while not ended:
            ended = batch.ended.wait(_SNAPSHOT_SECONDS)
            results = [row.result for row in batch.rows]
            yield Snapshot(results, batch.stages, batch.steps, ended, self._failure)
