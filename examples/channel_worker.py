"""A running kernel pulls its work items from a trio channel, and prints as it goes."""

import trio

import hsastream as hs

NEXT_ITEM = 1

SOURCE = r"""
#include <hsastream/rpc.h>

extern "C" __global__ void collatz() {
    for (long long start; (start = hs_call(NEXT_ITEM)) > 0;) {
        int steps = 0;
        for (long long n = start; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
        printf("%lld reaches 1 in %d steps\n", start, steps);
    }
}"""


async def main() -> None:
    send, receive = trio.open_memory_channel[int](0)

    async def next_item() -> int:
        return await anext(receive, 0)

    def on_print(message: hs.Message) -> None:
        print(f"[{message.stream.name}] {message.text}", end="")

    async with hs.open_device() as device:
        module = await device.compile(SOURCE, [f"-DNEXT_ITEM={NEXT_ITEM}"])
        stream = device.open_stream("worker", on_print=on_print, handlers={NEXT_ITEM: next_item})
        async with stream, send:
            await stream.launch(module["collatz"], grid=2, block=1)
            for number in (6, 27, 97, 871):
                await send.send(number)


if __name__ == "__main__":
    trio.run(main)
