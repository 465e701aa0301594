"""The one wait that blocks the thread: DLPack's export is a plain call, yet must be ordered."""

import select

from hsastream.scheduler.scheduler import Scheduler
from hsastream.scheduler.work import Work


def _needs_a_task(scheduler: Scheduler, work: Work) -> bool:
    in_flight = [other for queue in scheduler.queues.all for other in queue.works]
    if scheduler.hooks_started and any(other._talking for other in [work, *in_flight]):
        return True
    return not in_flight and not scheduler.has_ready()


def block_until_finished(scheduler: Scheduler, work: Work) -> None:
    """Serves the device meanwhile. No task can run, so it refuses to wait for one."""
    try:
        while not work._finished():
            if _needs_a_task(scheduler, work):
                raise BufferError(
                    "the buffer's pending work is waiting for a signal, a hook or another task, "
                    "and an export cannot: `await buffer.wait_idle()` first"
                )
            work._listen(scheduler.poke)
            poll = select.poll()
            poll.register(scheduler.wake_fd, select.POLLIN)
            poll.poll(100)  # the ring may drain with nobody watching its last packet
            scheduler.step()
    finally:
        scheduler.poke()  # we may have taken a wake-up that was meant for the service task
