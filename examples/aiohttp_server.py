"""An aiohttp server on asyncio that gives each request a stream and a deadline, and its clients.

`/sum/N` adds the numbers up to N, one launch for each. A request that runs out of time stops being
launched, and harms no other.
"""

import asyncio
from functools import partial

import numpy as np
from aiohttp import ClientSession, web

import hsastream as hs

SOURCE = 'extern "C" __global__ void step(long long* total, long long n) { *total += n; }'
LONGEST_DEADLINE = 30.0


async def handle(step: hs.Kernel, request: web.Request) -> web.Response:
    try:
        steps = int(request.match_info["steps"])
        deadline = min(LONGEST_DEADLINE, float(request.query.get("deadline", "inf")))
    except ValueError:
        return web.Response(status=400, text="not a number")
    device = step.module.device
    try:
        async with asyncio.timeout(deadline), device.open_stream() as stream:
            total = device.zeros(1, np.int64)
            for n in range(1, steps + 1):
                await stream.launch(step, total, n, grid=1, block=1)
            return web.Response(text=str((await total.download())[0]))
    except TimeoutError:
        return web.Response(status=504, text="too slow")


async def ask(session: ClientSession, query: str) -> str:
    async with session.get(f"/sum/{query}") as response:
        return f"{response.status} {await response.text()}"


async def run_clients(port: int) -> None:
    queries = ["100", f"{10**12}?deadline=0.2", "10", "ten"]
    async with ClientSession(f"http://127.0.0.1:{port}") as session:
        async with asyncio.TaskGroup() as group:
            answers = {query: group.create_task(ask(session, query)) for query in queries}
        for query, answer in answers.items():
            print(f"{query}: {answer.result()}")
        print(f"afterwards: {await ask(session, '3')}")


async def main() -> None:
    async with hs.open_device() as device:
        step = (await device.compile(SOURCE))["step"]
        app = web.Application()
        app.router.add_get("/sum/{steps}", partial(handle, step))
        runner = web.AppRunner(app)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()  # the system chooses the port
            await run_clients(runner.addresses[0][1])
        finally:
            await runner.cleanup()  # requests end before the device closes


if __name__ == "__main__":
    asyncio.run(main())
