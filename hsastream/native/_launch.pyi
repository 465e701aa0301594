"""The three steps of a launch: see `launch/launch.h`."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

_Inner = TypeVar("_Inner")
_Item = TypeVar("_Item")
_Public = TypeVar("_Public", bound=Handle[Any])

class Handle(Generic[_Inner]):
    """The base of a public class, whose objects only `wrap` can make."""

    _inner: _Inner
    _owner: Any

def wrap(kind: type[_Public], inner: object, owner: object, /) -> _Public: ...
@overload
def unwrap(public: Handle[_Inner], /) -> _Inner: ...
@overload
def unwrap(public: object, /) -> Any:
    """What a public object stands for, or None for anything else. A Span stands for itself."""

def specialisation(
    args: tuple[Any, ...], modes: bytes, adopt: Any, simplify: Any, /
) -> tuple[Any, Any, list[Any] | None]:
    """What Triton would specialise a kernel on: see `launch/specialise.c`."""

def describe_tensor(table: object, with_flags: bool, tensor: object, /) -> bytes:
    """For `abi.dlpack.unpack`. The table is its type's `__dlpack_c_exchange_api__`."""

def recall_tensor(
    tables: dict[type, object],
    known: dict[Any, _Item],
    otherwise: Callable[[object], _Item | None],
    value: object,
    /,
) -> _Item | None:
    """What is `known` for the value's description, if its type has one of these tables."""

def current_stream(table: object, device_type: int, device_id: int, /) -> int: ...

class Inbox(Generic[_Item]):
    """Any thread or finalizer may `put`. That wakes the event loop if `armed`, and disarms it."""

    items: list[_Item]
    wake_fd: int
    armed: bool
    def __init__(self, wake_fd: int, /) -> None: ...
    def put(self, item: _Item, /) -> None: ...
    def wake(self) -> None: ...

class Segment:
    """A range of bytes with one history. It inherits that of `sources`, which it supersedes."""

    start: int
    end: int
    current: bool
    spoiled: bool  # whether work that should have written it has failed
    def __init__(self, start: int, end: int, sources: list[Segment] = ..., /) -> None: ...
    def accesses(self) -> list[tuple[Any, int]]:
        """Each Task that is unfinished or has failed to write, with its kind of access."""

    def resembles(self, other: Segment, reader: object, /) -> bool:
        """Whether the two have the same accesses, leaving aside the reads of one Order."""

class Span:
    """A typed range of an allocation. Without a `history`, work keeps it alive but ignores it."""

    engine: Any
    allocation: Any
    history: Any
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    segments: list[Segment] | None
    unordered: bool
    read_only: bool
    on_host: bool
    def __init__(
        self,
        engine: object,
        allocation: object,
        history: object,
        address: int,
        nbytes: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        /,
    ) -> None: ...
    def derive(
        self, address: int, nbytes: int, shape: tuple[int, ...], dtype: np.dtype[Any], /
    ) -> Span: ...

class Op:
    """The one record of work: a launch, a copy, a fill, a graph, or a step that the host takes."""

    engine: Any
    kind: int  # an `engine.ops.Kind`
    subject: Any  # the kernel as users know it, or else a label
    image: bytes  # its packets and their arguments
    size: int
    alignment: int
    accesses: list[tuple[Span, int]]
    rpc: int
    flags: int  # more for each of its packets: see `core/packet.h`
    signature: Any  # of a launch, with the geometry as it was asked for
    grid: Any
    block: Any
    shared: int
    steps: Callable[[], list[Op]] | None  # of a graph: gives its launches, one by one
    parts: tuple[Op, ...]  # of PARTS: what is submitted in its place
    keeps: object
    tensors: list[Any] | None  # other libraries', whose streams it is ordered with
    call: Any  # of a CALL: submits it, given what `Order.submit` takes
    def __init__(
        self,
        engine: object,
        kind: int,
        subject: object,
        image: bytes,
        accesses: list[tuple[Span, int]],
        /,
    ) -> None: ...

class Table:
    """A kernel's parameters and limits. A subclass converts or refuses whatever is unusual."""

    engine: Any
    subject: Any
    links: dict[Any, Any]  # by queue
    def __init__(self, **settings: Any) -> None: ...
    def prepare(
        self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any, /
    ) -> Op: ...

class Task:
    order: Any
    op: Op  # None once it has finished, or has failed before it could start
    queue: Any
    previous: Self | None
    needs: list[Self] | None
    follows: list[Self] | None
    failure: Any
    session: Any
    listeners: dict[Callable[[], object], None] | None
    dependents: dict[Callable[[], object], None] | None
    link: object
    times: tuple[float, float] | None
    due: list[Any]  # where it is put when its listeners have something to hear
    future: Any  # the public object, while anything holds it
    serial: int
    first: int  # the positions of its first and last packets
    position: int
    state: int
    accepted: bool
    timed: bool
    settles_on_host: bool
    def move(self, state: int, /) -> None: ...
    def fail(self, failure: object, /) -> None: ...
    def want(self) -> None:
        """Has the event loop woken when its packets complete."""

class Order:
    engine: Any
    queue: Any  # the last that it used
    last: Any | None
    backlog: deque[Any]
    due: list[Any]
    task_type: type[Any]
    failure: Any  # which all new work inherits
    pending: int
    limit: int
    thread: int
    foreign_stream: int  # another library's, on which the work that is submitted now will run
    open: bool
    timed: bool
    traced: bool
    hooked: bool
    @overload
    def submit(self, op: Op, /) -> Any: ...
    @overload
    def submit(self, op: Op, needs: list[Any] | None, counter: Any, /) -> Any:
        """The one way in for all work: plans a Task, and publishes it if nothing is in the way.

        It calls the subclass's `screen` first if anything is unusual, and its `held` if the
        Task went to the backlog. If it raises, as with `WouldBlock`, it has done nothing.
        """

    def plan(self, op: Op, needs: list[Any] | None, /) -> Any:
        """A Task that knows its hazards. Nothing else knows of it until it is held or published."""

    def hold(self, task: Any, /) -> None:
        """Accepts it into the backlog."""

class Queue:
    consumer: Any
    retired: int
    rpc_until: int  # the last position of a kernel that uses RPC
    waits_until: int  # the last position of a wait for another queue
    direct: bool  # whether streams may publish here with no further checks
    shared: bool
    dead: bool  # its ring is no longer to be touched
    last: Any | None
    def __init__(self, ring: int, index: int, /) -> None: ...
    def publish(self, task: Any, may_wait: bool, /) -> bool:
        """Accepts the Task if that is still to do, and starts it. False if it did nothing."""

    def completed(self) -> int: ...
    def retire(self, position: int, /) -> None: ...
    def idle(self) -> bool: ...
    def task_at(self, position: int, /) -> Any | None:
        """The first Task in flight that ends at this position or later."""

    def tasks(self) -> list[Any]: ...
