"""Opens a cluster."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, final

from hsastream import ArgumentError, ClosedResourceError, DeviceInfo, DeviceUnavailable
from hsastream.backends import NAMES
from hsastream.bench.cluster.sharing import Crew, share
from hsastream.bench.progress import progress_bar
from hsastream.bench.rows import Row
from hsastream.runtime import loops

if TYPE_CHECKING:
    from hsastream.bench.cluster.remote import Remote

CASE_TIMEOUT = 120.0


class Workers:
    """What a `Cluster` stands for."""

    def __init__(self, remotes: list[Remote], case_timeout: float) -> None:
        self.remotes, self._case_timeout, self._busy = remotes, case_timeout, False

    async def run(self, rows: Sequence[Row]) -> bool:
        """Finishes the rows and races the finalists. False if it ran out of workers."""
        if not self.remotes:
            raise ClosedResourceError("the cluster is closed")
        if self._busy:
            raise ArgumentError("the cluster is running another sweep, which this would disturb")
        self._busy = True
        try:
            limit = self._case_timeout + rows[0].job.settings.warmup
            crew = Crew(self.remotes, await self.remotes[0].send(rows), limit)
            await crew.wait_for_one()
            with progress_bar(sum(row.is_due for row in rows)) as show:
                return await share(crew, rows, show)
        finally:
            self._busy = False

    def device_of(self, models: Sequence[str | None]) -> DeviceInfo | None:
        """None unless there is just one."""
        greetings = filter(None, (remote.greeting for remote in self.remotes))
        return next((each.device for each in greetings if [each.origin.device] == models), None)


@final
class Cluster:
    """Workers on Ray, which `sweep` takes in place of a device. `open_cluster` makes one.

    Its length is the number of workers.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def __len__(self) -> int:
        return len(self._workers.remotes)

    def __repr__(self) -> str:
        return f"<Cluster of {len(self)} worker(s)>"


def workers_of(cluster: Cluster) -> Workers:
    return cluster._workers  # noqa: SLF001


def _start(stack: contextlib.ExitStack, address: str | None, backend: str | None) -> list[Remote]:
    try:
        from hsastream.bench.cluster import connection, remote
    except ModuleNotFoundError as error:
        raise DeviceUnavailable(
            f"a cluster needs Ray: `pip install 'hsastream[cluster]'` ({error})"
        ) from None
    stack.enter_context(connection.connected(address, backend))
    remotes = stack.enter_context(remote.placed(backend))
    stack.callback(remotes.clear)
    return remotes


@contextlib.asynccontextmanager
@loops.protected
async def open_cluster(
    address: str | None = None, device: str | None = None, *, case_timeout: float = CASE_TIMEOUT
) -> AsyncIterator[Cluster]:
    """Starts a worker for each GPU of a Ray cluster, for ``async with``, under trio or asyncio.

    A `sweep` on it shares its cases among the workers. One that faults, hangs or kills its worker
    costs its own row only. This process opens no device. It needs the extra ``cluster``.

    Args:
      address: ``"HOST:PORT"`` or ``"auto"``, of a Ray that this machine is a node of. The default
        is the Ray that this process has joined, or else a private one that ends with the block.
      device: ``"hsa"``, ``"cuda"``, or ``"cpu"`` for one worker on each node. The default is
        ``$HSASTREAM_DEVICE``, else the GPUs if there are any, else the CPUs.
      case_timeout: Seconds that a case may take to build, to be checked, or over a round of
        samples. After that it counts as hung.

    Raises:
      DeviceUnavailable: if Ray is not installed or cannot be reached, or no worker has a device.
      ArgumentError: if an argument is not valid.
    """
    backend = device or os.environ.get("HSASTREAM_DEVICE") or None
    if backend not in (None, *NAMES):
        raise ArgumentError(
            f"a cluster's device is one of {', '.join(NAMES)}, not {backend!r}. To choose among "
            "GPUs, set HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES where Ray is started"
        )
    if not isinstance(address, str | None):
        raise ArgumentError(f"address must be a str, not {address!r}")
    if not (isinstance(case_timeout, int | float) and case_timeout > 0):
        raise ArgumentError(f"case_timeout must be a number above 0, not {case_timeout!r}")
    loop, stack = loops.current(), contextlib.ExitStack()
    await loop.checkpoint()
    try:
        remotes = await loop.run_in_thread(lambda: _start(stack, address, backend), shield=True)
        await Crew(remotes, [], case_timeout).wait_for_one()
        yield Cluster(Workers(remotes, case_timeout))
    finally:
        await loop.run_in_thread(stack.close, shield=True)
