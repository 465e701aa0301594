"""Cancels work at a chosen moment."""

import anyio

from tests import loops
from tests.kit import until


async def cancel_when(reached, work, then=None):
    """`then` is called once the cancellation has had time to get through, if it could."""

    async def later():
        await anyio.sleep(0.02)
        then()

    async with anyio.create_task_group() as outer:
        async with loops.cancel_scope() as scope, anyio.create_task_group() as group:
            group.start_soon(work)
            await until(reached)
            if then is not None:
                outer.start_soon(later)
            scope.cancel()
