"""Runs a test under each way to cancel: trio's scopes, asyncio's own, and anyio's on asyncio.

    @loops.each
    async def test_a_wait_can_be_abandoned(kit):
        async with loops.cancel_scope(0.01) as scope:
            await kit.device.signal(1).wait()
        assert scope.cancelled_caught

asyncio cancels once, and the other two at every await. For sleeps and events, use anyio's. A
subprocess inherits the test's loop, and starts it with `loops.run(main)`.
"""

import asyncio
import contextlib
import inspect
import math
import os
from types import SimpleNamespace

import anyio
import trio
import uvloop

NAMES = ("trio", "asyncio", "anyio")
VARIABLE = "TEST_LOOP"
_NATIVE = ("asyncio", "uvloop")  # the second only where a `loops` mark names it


def each(test):
    import pytest  # which subprocesses would be slow to import

    return pytest.mark.loops(*NAMES)(test)


def current():
    assert VARIABLE in os.environ, "a test that cancels needs @loops.each"
    return os.environ[VARIABLE]


def run(main, *args):
    if (name := os.environ.get(VARIABLE, "trio")) == "trio":
        return trio.run(main, *args)
    return (uvloop if name == "uvloop" else asyncio).run(main(*args))


class _TaskScope:
    """`asyncio.timeout` and `Task.cancel`, in the shape of a cancel scope."""

    cancel_called = cancelled_caught = False

    def __init__(self):
        self._task = asyncio.current_task()

    def cancel(self):
        if not self.cancel_called:
            self.cancel_called = True
            self._task.cancel()

    deadline = property(fset=lambda self, when: self._timeout.reschedule(when))

    @contextlib.asynccontextmanager
    async def enter(self, seconds):
        others, delivered = self._task.cancelling(), False
        try:
            async with asyncio.timeout(None if seconds == math.inf else seconds) as self._timeout:
                try:
                    yield self
                except asyncio.CancelledError:
                    delivered = True
                    if not self.cancel_called or self._task.cancelling() > others + 1:
                        raise
                    self.cancelled_caught = True
                finally:
                    if self.cancel_called:
                        if not delivered:  # a second, stray one must reach the test
                            with contextlib.suppress(asyncio.CancelledError):
                                await asyncio.sleep(0)
                        self._task.uncancel()
        except TimeoutError:
            if not self._timeout.expired():
                raise
            self.cancelled_caught = True


@contextlib.asynccontextmanager
async def cancel_scope(seconds=math.inf):
    """Has `cancel()`, `cancel_called`, `cancelled_caught`, and a `deadline` to set."""
    if current() in _NATIVE:
        async with _TaskScope().enter(seconds) as scope:
            yield scope
    else:
        with (trio if current() == "trio" else anyio).move_on_after(seconds) as scope:
            yield scope


async def cancel_now(scope):
    """For a next call that must see it: asyncio learns of anyio's only once the task yields."""
    scope.cancel()
    if current() == "anyio":
        with contextlib.suppress(asyncio.CancelledError):
            await anyio.sleep_forever()


@contextlib.asynccontextmanager
async def task_group():
    """Has `start_soon(function, *args)`, and `cancel()` for the end of the block."""
    if current() not in _NATIVE:
        async with trio.open_nursery() if current() == "trio" else anyio.create_task_group() as own:
            yield SimpleNamespace(start_soon=own.start_soon, cancel=own.cancel_scope.cancel)
        return

    async def call(function, *args):
        await function(*args)

    tasks = []
    async with asyncio.TaskGroup() as group:
        yield SimpleNamespace(
            start_soon=lambda *call_: tasks.append(group.create_task(call(*call_))),
            cancel=lambda: [task.cancel() for task in tasks],
        )


async def call_with_fixtures(test, arguments):
    """On asyncio. pytest-trio gives each async fixture as a placeholder, to be opened in a loop."""
    opened = {}

    async def resolve(value):
        if type(value).__name__ != "TrioFixture":
            return value
        if value not in opened:
            result = value._func(**await resolve_all(value._pytest_kwargs))
            if inspect.isasyncgen(result):
                stack.push_async_callback(anext, result, None)
                result = await anext(result)
            elif inspect.isgenerator(result):
                stack.callback(next, result, None)
                result = next(result)
            opened[value] = await result if inspect.iscoroutine(result) else result
        return opened[value]

    async def resolve_all(values):
        return {name: await resolve(value) for name, value in values.items()}

    async with contextlib.AsyncExitStack() as stack:
        await test(**await resolve_all(arguments))
