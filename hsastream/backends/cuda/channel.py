"""What the device writes for each channel, which is a ring on a stream: a mark and a mailbox."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from hsastream.backends.cuda.driver import HOST_MAPPED, Driver
from hsastream.rpc.mailbox import Mailbox, mailbox_bytes, senders_bytes

_LINE = 128


class ChannelMemory(NamedTuple):
    mark: int
    mailbox: Mailbox


def allocate_channel_memory(
    driver: Driver, count: int, idle_stream: Any, opened: ExitStack
) -> list[ChannelMemory]:
    """All at once as the device opens, so that no launch allocates. The context is current."""
    # A line more of each: for the mark, and for what `Senders` of rpc.hpp adds.
    host_step, device_step = (
        size + -size % _LINE + _LINE for size in (mailbox_bytes(), senders_bytes())
    )
    host = driver.get("uint64_t", "cuMemHostAlloc", count * host_step, HOST_MAPPED)
    opened.callback(driver.undo, "cuMemFreeHost", host)
    device = driver.get("uint64_t", "cuMemAlloc_v2", count * device_step)
    opened.callback(driver.undo, "cuMemFree_v2", device)
    driver.call("cuMemsetD8Async", device, 0, count * device_step, idle_stream)
    driver.call("cuStreamSynchronize", idle_stream)
    memories = []
    for index in range(count):
        mark = host + index * host_step
        driver.ffi.cast("uint64_t *", mark)[0] = 0
        memories.append(ChannelMemory(mark, Mailbox(mark + _LINE, device + index * device_step)))
        opened.callback(memories[-1].mailbox.close)
    return memories
