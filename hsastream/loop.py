"""trio's checkpoint, with advice for callers who are not in trio."""

import trio


def require_trio() -> None:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "hsastream runs in trio. From asyncio or a notebook, put this in an async function and "
            "`await hs.from_asyncio(function)`; from plain code, use `trio.run(function)`"
        ) from None


async def checkpoint() -> None:
    require_trio()
    await trio.lowlevel.checkpoint()
