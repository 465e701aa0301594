"""Finds a kernel's best parameters once, and keeps them on disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from hsastream import ArgumentError, Device
from hsastream.bench.contest import Contest
from hsastream.bench.rows import Job
from hsastream.bench.sampling import Rig, Settings, check_seconds
from hsastream.bench.search import Guided, Whole
from hsastream.bench.space import Space
from hsastream.bench.winners import Shelf
from hsastream.log import logger
from hsastream.runtime import loops

_SEARCH_SHARE = 0.9  # of `max_time`; the rest is for the final


def _check_axes_are_named(job: Job, space: Space) -> None:
    """A sweep may repeat its cases so, but a choice among equal cases is mere noise."""
    functions = list(filter(None, [job.case, job.check, space.where]))
    for name, values in space.axes.items():
        if len(values) > 1 and not any(each.takes(name) for each in functions):
            raise ArgumentError(
                f"the axis {name!r} changes nothing, as no function has such a parameter: "
                f"`case` takes ({', '.join(sorted(job.case.names))})"
            )


async def _search(contest: Contest, search: Whole | Guided) -> bool:
    """Whether it tried every case. Its first batch always gets a round, to have an answer."""
    loop = loops.current()

    async def go_on() -> None:
        while points := await search.batch(contest.times):
            await contest.admit(points)

    while not contest.finalists and (points := await search.batch(contest.times)):
        await contest.admit(points)
        if not contest.seconds_left():
            return False
    complete = await loop.run_for(contest.seconds_left(_SEARCH_SHARE), go_on)
    await loop.run_for(contest.seconds_left(), contest.finish)
    return complete


async def tune(
    device: Device,
    case: Callable[..., Any],
    *,
    axes: Mapping[str, Iterable[Any]],
    key: Any = None,
    where: Callable[..., Any] | None = None,
    check: Callable[..., Any] | None = None,
    max_time: float | None = None,
    cache: Literal["hot", "cold"] = Settings.cache,
) -> dict[str, Any]:
    """The fastest parameters that pass the check, found once and then kept on disk.

    It tunes again when the model of device, the compiler, a kernel's source, the axes, the key or
    the code of one of the functions changes. Like `sweep`, it leaves buffers as it found them.

    Args:
      device: The device that it runs on.
      case: As for `sweep`. A case that fails is passed over.
      axes: The values of each parameter, by name.
      key: Numbers, strings, dtypes and collections of them. Problems with the same key share an
        answer, if it passes `check` on each. Without one, each problem is tuned: that is, each set
        of the buffers' shapes and the kernel's other arguments.
      where: A plain function of the parameters, which is false for those to leave out.
      check: As for `sweep`. Each case that takes the lead is checked.
      max_time: Seconds for a search that may stop before it has tried all, and needs the extra
        ``tune``. Without it every case is tried, up to 10,000.
      cache: As for `measure`.

    Raises:
      ArgumentError: if an argument is not valid, or no function takes one of the axes.
      DeviceLost: if a case loses the device. It names the case.
      Exception: the first case's error, if none works.
    """
    budget = math.inf if max_time is None else max_time
    check_seconds("max_time", budget)
    job = Job.of(getattr(case, "__name__", "case"), case, check, Settings(cache=cache))
    _check_axes_are_named(job, space := Space(axes, where))
    shelf = Shelf(device, job, space, key)
    if (winner := await shelf.recall(budget)) is None:
        search = Whole(space) if budget == math.inf else Guided(space)
        contest = Contest(await Rig.make(device, job.settings), job, space, budget)
        complete = await _search(contest, search)
        await shelf.keep(ranked := contest.ranked(), math.inf if complete else budget)
        winner = ranked[0][0]
        logger().info("tuned", case=job.name, tried=len(ranked), seconds=contest.times[winner])
    return space.params(winner)
