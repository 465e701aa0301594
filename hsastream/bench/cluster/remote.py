"""The driver's handles on the workers. Ray places them, and restarts one that dies."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hsastream import ClosedResourceError, DeviceUnavailable
from hsastream.backends import HOST
from hsastream.bench.cluster.messages import Greeting, Snapshot
from hsastream.bench.cluster.parcel import Parcel
from hsastream.bench.cluster.worker import Worker
from hsastream.bench.result import Result
from hsastream.bench.rows import Row
from hsastream.runtime import loops

T = TypeVar("T")

_WAIT_SECONDS = 0.1  # the longest that a cancellation waits for a thread
_START_SECONDS = 120
_START_TRIES = 5


def _check_joined() -> None:
    if not ray.is_initialized():  # the next call would start one, with Ray's own defaults
        raise ClosedResourceError("Ray was shut down while the cluster was open")


async def _call(function: Callable[[], T]) -> T:
    """It is shielded, as Ray must not be shut down under a thread that is inside it."""
    await loops.current().checkpoint()
    _check_joined()
    return await loops.current().run_in_thread(function, shield=True)


def _is_ready(pending: Any) -> bool:
    return bool(ray.wait([pending], timeout=_WAIT_SECONDS)[0])


def _summary(error: Exception) -> str:
    """Ray's messages run to many lines, of which the last has the cause."""
    return str(error).strip().splitlines()[-1].strip()


class Remote:
    """One worker.

    Attributes:
      greeting: From the last time that it was ready.
    """

    def __init__(self, node: Mapping[str, Any], backend: str | None) -> None:
        self.host: str = node["NodeManagerHostname"]
        self.greeting: Greeting | None = None
        self._actor = (
            ray.remote(Worker)
            .options(
                num_cpus=0,
                num_gpus=int(backend != HOST),
                max_restarts=-1,
                # So that it ends with its node, and does not wait for a GPU to come free elsewhere.
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            )
            .remote(backend)
        )

    @staticmethod
    async def send(rows: Sequence[Row]) -> list[Any]:
        """The parcel of these rows, for any worker."""
        return await _call(lambda: [ray.put(Parcel.of(rows))])

    async def prepare(self, parcels: list[Any], wanted: Callable[[], object]) -> Greeting | None:
        """Waits until it can take rows, or gives None once it is no longer wanted.

        Raises:
          DeviceUnavailable: if it cannot.
        """
        method = self._actor.prepare.options(max_task_retries=_START_TRIES)
        deadline = time.monotonic() + _START_SECONDS
        try:
            pending = await _call(lambda: method.remote(parcels))
            while not await _call(lambda: _is_ready(pending)):
                if not wanted():
                    return None
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it did not start in {_START_SECONDS} s: is its GPU taken?")
            answer: Greeting | str = await _call(lambda: ray.get(pending))
        except (RayError, TimeoutError) as error:
            answer = _summary(error)
        if isinstance(answer, str):
            raise DeviceUnavailable(f"the worker on {self.host} cannot be used: {answer}")
        self.greeting = answer
        return answer

    async def run(
        self,
        parcels: list[Any],
        earlier: Mapping[int, Result],
        limit: float,
        tell: Callable[[Snapshot], object],
    ) -> Snapshot:
        """Gives the last snapshot. If there is none, the process is replaced.

        Raises:
          TimeoutError: if no step ends for `limit` seconds.
          ChildProcessError: if the worker dies.
        """
        snapshot, steps, deadline = None, 0, time.monotonic() + limit

        def receive() -> Snapshot | None:
            return ray.get(next(snapshots)) if _is_ready(snapshots) else None

        try:
            snapshots = await _call(lambda: self._actor.run.remote(parcels, earlier))
            while time.monotonic() < deadline:
                if snapshot := await _call(receive):
                    tell(snapshot)
                    if snapshot.ended:
                        return snapshot
                    if snapshot.steps != steps:
                        steps, deadline = snapshot.steps, time.monotonic() + limit
            raise TimeoutError
        except RayError as error:  # of a crash, Ray knows only that the connection broke
            crashed = isinstance(error, RayActorError)
            raise ChildProcessError(
                "it crashed or exited" if crashed else _summary(error)
            ) from None
        except BaseException:  # nothing less stops a kernel, or a case in native code
            await loops.current().run_in_thread(lambda: self.kill(restart=True), shield=True)
            raise

    def kill(self, *, restart: bool = False) -> None:
        if ray.is_initialized():
            ray.kill(self._actor, no_restart=not restart)


@contextlib.contextmanager
def placed(backend: str | None) -> Iterator[list[Remote]]:
    """A worker for each GPU, or else for each node. It blocks."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    places = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
    if backend == HOST or not (backend or places):
        backend, places = HOST, [node for node in nodes if node["Resources"].get("CPU")]
    if not places:
        raise DeviceUnavailable(f"Ray counts no {'CPU' if backend == HOST else 'GPU'} on any node")
    with contextlib.ExitStack() as stack:
        workers = []
        for node in places:
            workers.append(worker := Remote(node, backend))
            stack.callback(worker.kill)
        yield workers
