"""Carries what kernels ask of the host from each queue to the launch that asked."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol

from hsastream.rpc.requests import CALL_FAILED, Abort, Call, Print
from hsastream.scheduler import faults
from hsastream.scheduler.queue import Queue
from hsastream.scheduler.work import Failure, Work

if TYPE_CHECKING:
    from hsastream.scheduler.scheduler import Scheduler

_COMPLAINTS_KEPT = 3


class Listener(Protocol):
    def behind(self) -> bool:
        """Whether its kernel should be made to wait."""

    def print(self, conversation: Conversation, request: Print) -> None: ...

    def call(self, conversation: Conversation, request: Call) -> None: ...

    def hang_up(self, conversation: Conversation) -> None:
        """The launch has ended, so nothing more will come, and no call needs its answer."""


class Conversation:
    """One launch of a kernel that talks. It is settled once the kernel has ended and been heard."""

    def __init__(self, work: Work, listener: Listener, *, hold: bool) -> None:
        self.work, self.listener, self._hold = work, listener, hold
        self.unheard = 0  # messages on their way to a hook
        self.complaints: deque[bytes] = deque(maxlen=_COMPLAINTS_KEPT)  # the last on stderr
        self._ended = False
        self._failure: Failure | None = None
        work._held += hold
        work._talking = True

    def fail(self, error: BaseException | Failure) -> Failure:
        """Takes effect as the launch settles. If it never does, the device's close raises it."""
        if self._failure is None:
            assert self.work._lane is not None
            new_failure = self.work._lane.scheduler.new_failure
            self._failure = error if isinstance(error, Failure) else new_failure(error)
        return self._failure

    def heard(self) -> None:
        self.unheard -= 1
        if self._ended and not self.unheard:
            self._settle()

    def end(self) -> None:
        self.listener.hang_up(self)
        self._ended = True
        if not self.unheard:
            self._settle()

    def _settle(self) -> None:
        work = self.work
        work._talking = False
        if self._failure is not None and work._lane is not None:
            work._lane.fail(work, self._failure)
        work._held -= self._hold
        work._notify()


class Switchboard:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: dict[Queue, dict[int, Conversation]] = {}  # by position, oldest first
        self._settling: set[Work] = set()

    def begin(self, queue: Queue, position: int, conversation: Conversation) -> None:
        def end() -> None:
            self._drain(queue, position)
            del self._open[queue][position]
            if self._open[queue]:
                self._scheduler.poke()  # the backend wakes us only after it has run dry
            else:
                del self._open[queue]
            conversation.end()
            if (work := conversation.work)._talking:
                self._settling.add(work)
                work._when(lambda: not work._talking, lambda: self._settling.remove(work))

        self._open.setdefault(queue, {})[position] = conversation
        conversation.work._when(lambda: queue.retired >= position, end)

    def unsettled(self) -> list[Work]:
        """Launches that have ended, and whose output is still on its way to a hook."""
        return list(self._settling)

    def serve(self) -> None:
        """One bounded batch from each queue, so that other tasks get their turn."""
        for queue, conversations in list(self._open.items()):
            oldest = next(iter(conversations.values()), None)
            if oldest and not oldest.listener.behind() and self._take(queue):
                self._scheduler.poke()

    def last_words(self, queue: Queue) -> list[tuple[Work, str]]:
        """Hears out a halted queue. Returns what its launches wrote to stderr, such as asserts."""
        conversations = self._open.get(queue, {})
        if conversations:
            self._drain(queue, max(conversations))
        return [(c.work, _text(c)) for c in conversations.values() if c.complaints]

    def _drain(self, queue: Queue, position: int) -> None:
        while 0 < self._take(queue) <= position:
            pass

    def _take(self, queue: Queue) -> int:
        """Returns the highest position heard from, or 0."""
        conversations, highest = self._open.get(queue, {}), 0
        for request in () if queue.dead else queue.consumer.take():
            highest = max(highest, request.position)
            conversation = conversations.get(request.position)
            if conversation is None:  # a kernel has written over the protocol's memory
                if isinstance(request, Call):
                    request.answer(CALL_FAILED % 2**64)
            elif isinstance(request, Print):
                if self._scheduler.recorder is not None:
                    self._scheduler.recorder.printed(conversation.work, request.text)
                if request.stderr:
                    conversation.complaints.append(request.text)
                conversation.listener.print(conversation, request)
            elif isinstance(request, Abort):
                conversation.fail(faults.blame([conversation.work], request.reason))
            else:
                conversation.listener.call(conversation, request)
        return highest


def _text(conversation: Conversation) -> str:
    return b"".join(conversation.complaints).decode(errors="replace").strip()
