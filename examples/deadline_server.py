"""A server that gives each request a stream and a deadline, and a client to try it.

A request is a count of steps and a time limit in seconds. One that runs out of time stops being
launched, and harms no other.
"""

from functools import partial

import numpy as np
import trio

import hsastream as hs

SOURCE = 'extern "C" __global__ void step(long long* total, long long n) { *total += n; }'
LONGEST_DEADLINE = 60.0


async def handle(step: hs.Kernel, connection: trio.SocketStream) -> None:
    device, reply = step.module.device, b"too slow"
    try:
        with trio.move_on_after(LONGEST_DEADLINE) as scope:
            count, seconds = (await connection.receive_some()).split()
            scope.deadline = min(scope.deadline, trio.current_time() + float(seconds))
            steps, total = int(count), device.zeros(1, np.int64)
            async with device.open_stream() as stream:
                for n in range(1, steps + 1):
                    await stream.launch(step, total, n, grid=1, block=1)
            reply = b"%d" % (await total.download())[0]
    except ValueError:
        reply = b"expected two numbers"
    await connection.send_all(reply)


async def ask(port: int, steps: int, seconds: float) -> str:
    async with await trio.open_tcp_stream("127.0.0.1", port) as connection:
        await connection.send_all(b"%d %f" % (steps, seconds))
        return (await connection.receive_some()).decode()


async def main() -> None:
    async with hs.open_device() as device, trio.open_nursery() as nursery:
        handler = partial(handle, (await device.compile(SOURCE))["step"])
        listeners = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
        port = listeners[0].socket.getsockname()[1]
        for number, (steps, seconds) in enumerate([(100, 60), (10**12, 0.2), (10, 60)]):
            print(f"request {number}: {await ask(port, steps, seconds)}")
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
