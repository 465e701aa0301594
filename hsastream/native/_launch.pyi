"""The steps that every piece of work takes: see `launch/launch.h`."""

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
    args: tuple[Any, ...], modes: bytes, converters: tuple[Any, Any, Any], /
) -> tuple[Any, Any]:
    """What Triton would specialise a kernel on: see `launch/specialise.c`."""

def bump_versions(op: Op, /) -> None:
    """Tells the libraries that count writes, as autograd does, of the tensors that it writes."""

def release_tensors(op: Op, /) -> None:
    """Lets go of those that are not pinned, if their allocator goes by the order of its stream."""

def launch_on(launcher: int, op: Op, stream: int | None, /) -> int:
    """Gives a launch to an `hs_launcher`, bumps versions, and returns the driver's status.

    With no stream it takes its tensors' current one, and leaves the rest to its `Gpu`'s `conclude`.
    """

_Class = TypeVar("_Class", bound=type)

def call_in_c(subclass: _Class, /) -> _Class:
    """Has calls of a `Caller`'s subclass go to C first, and only then to its `__call__`."""

class Caller:
    """Calls a kernel by its `latest` table and launcher."""

class Producer:
    """The part of a library that C needs."""

    table: object | None  # its type's `__dlpack_c_exchange_api__`
    hides_state: bool  # whether a tensor with a known layout can still be unfit
    bump: Callable[[list[Any]], object] | None
    sets_flags: bool
    shows_stream: bool
    stream_ordered: bool  # whether it reuses a dropped tensor's memory only behind its stream
    def __init__(self, table: object, kind: int, number: int, default_stream: int, /) -> None: ...
    def layout(self, tensor: object, /) -> bytes:
        """For `abi.dlpack.unpack`."""

    def table_stream(self) -> int: ...
    def use_torch_calls(self, *addresses: int) -> None:
        """Functions with which C can see that hidden state, and autograd's: see `TorchCalls`."""

class Intake:
    """Gives a tensor a Span like the one that is known for its layout, or else calls `inspect`."""

    def __new__(
        cls,
        producers: dict[type, Any],
        known: dict[Any, Span],
        inspect: Callable[[Any], Span | None],
        /,
    ) -> Self: ...
    def __call__(self, value: object, /) -> Span | None: ...
    def still_knows(self, span: Span, /) -> bool:
        """True if its tensor is just as it was. False also when only Python could tell."""

class Inbox(Generic[_Item]):
    """Any thread or finalizer may `put`. That wakes the event loop if `armed`, and disarms it."""

    items: list[_Item]
    wake_fd: int
    armed: bool
    def __init__(self, wake_fd: int, /) -> None: ...
    def put(self, item: _Item, /) -> None: ...
    def wake(self) -> None: ...

def block_size(size: int, /) -> int:
    """Of the pool's blocks that serve this many bytes."""

def copy_op(target: Span, source: Span, /) -> Op:
    """The ranges must not overlap."""

def put_bytes(target: Span, source: object, /) -> bool:
    """Copies into memory that the host reaches. False, with nothing done, unless contiguous."""

def get_bytes(source: Span, target: object, /) -> bool: ...
def any_tentative(values: tuple[Any, ...], /) -> bool:
    """Whether one is a buffer that has yet to be placed: see `engine.reuse`."""

class History:
    """The accesses to some bytes. It may begin after the unfinished work of another."""

    start: int
    end: int
    def __init__(self, start: int, size: int, before: History = ..., /) -> None: ...
    def __len__(self) -> int: ...
    def accesses(self, address: int = ..., size: int = ..., /) -> list[tuple[Any, int]]:
        """Each Task that is unfinished or has failed to write, with its kind of access."""

    def spoiled(self) -> bool:
        """False only if no write to any of it has failed."""

    def forget_failures(self, address: int, size: int, /) -> None:
        """For bytes that another library has written."""

class Allocation:
    """The bytes behind a buffer and its views. One whose `owner` is a Region returns its block."""

    memory: Any
    owner: Any  # whatever keeps them valid
    address: int
    exported: bool  # another library may still see it after the device closes
    # For a table that knows this weakly. To hold a history would be to hold its failures' frames.
    history: Any
    clearing: Any  # the fill of a large `zeros`, which a view must wait for
    def __init__(self, memory: str, owner: object, address: int = ..., /) -> None: ...

class Region:
    memory: Any
    address: int
    size: int
    block_size: int
    shelf: list[Any]
    empty: bool
    emptied: int  # higher for one that became empty later
    def __init__(self, pool: Pool, memory: str, address: int, size: int, block: int, /) -> None: ...

class Pool:
    engine: Any
    thread: int
    open: bool  # whether `take` and `small_buffer` may do anything
    byte: np.dtype[Any]
    shelves: dict[str, dict[int, list[Any]]]  # by memory, and then by the size of a block
    dtypes: dict[object, tuple[np.dtype[Any], int]]  # with its size, by what users give for it
    dropped: Inbox[Any]  # woken when a region becomes empty
    used: int
    empty_bytes: int
    def take(self, size: int, memory: str, /) -> Span | None:
        """A block with no history, if one is at hand."""

    def small_upload(self, target: object, source: object, most: int, /) -> Op | None:
        """Sets an array aside and gives its copy, if all is plainly right and a block is free."""

    def take_from(self, shelf: list[Any], size: int, /) -> Span | None: ...
    def small_buffer(self, shape: object, dtype: object, memory: object, /) -> Span | None:
        """With a history, if the arguments are plainly right and a small block is at hand."""

class Span:
    """A typed range of an allocation. Without a `history`, work keeps it alive but ignores it.

    Reading `allocation`, `history` or `address` places one that is `tentative`.
    """

    engine: Any
    allocation: Any
    history: Any
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tensor: Any  # if it is another library's, or None
    library: Any
    pinned: Any  # what keeps the memory that the tensor had, if the work has to hold that
    tentative: Any  # an `engine.reuse.Tentative`, or None
    unordered: bool
    output: bool
    read_only: bool
    on_host: bool
    packet_flags: int  # for a kernel that is given it
    def __init__(
        self,
        engine: object,
        allocation: object,
        history: History | None,
        address: int,
        nbytes: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        /,
        *,
        tentative: bool = False,
    ) -> None: ...
    def slice(self, index: object, /) -> Span | None:
        """The rows that a slice with no step names. None for any other index."""

    def of_tensor(self, tensor: object, library: Producer, /) -> Span:
        """The same bytes, as those of this tensor."""

    def derive(
        self, offset: int, nbytes: int, shape: tuple[int, ...], dtype: np.dtype[Any], /
    ) -> Span: ...
    def launch_access(self, writes: bool, /) -> int:
        """The kind of access of a kernel that is given it."""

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
    hides: bool  # whether its arguments may hold addresses
    listed: bool  # whether it was told which memory those mean
    signature: Any  # of a launch, with the geometry as it was asked for
    grid: Any
    block: Any
    shared: int
    steps: Callable[[], list[Op]] | None  # of a graph: gives its launches, one by one
    parts: tuple[Op, ...]  # of PARTS: what is submitted in its place
    keeps: object
    borrows: bool  # whether it was given another library's tensor
    @property
    def tensors(self) -> list[tuple[Span, int]] | None:
        """The accesses to those."""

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

    overridden: bool  # whether the subclass has a `prepare` of its own
    engine: Any
    subject: Any
    links: dict[Any, Any]  # by queue
    def __init__(self, **settings: Any) -> None: ...
    def allow(self, group_size: int, shared: int, most_groups: int, /) -> None:
        """What C may pass by itself, of a kernel whose groups run together."""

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
    alone: bool  # whether it starts only when all before it has finished
    settles_on_host: bool
    def move(self, state: int, /) -> None: ...
    def fail(self, failure: object, /) -> None: ...
    def want(self) -> None:
        """Has the event loop woken when its packets complete."""

    def hurry(self) -> None:
        """Tells the backend that somebody is about to wait for it."""

    def release(self) -> None:
        """Tells the backend if nothing is left that could observe its end."""

    def reap(self) -> bool:
        """Reaps its queue, and tells whether it has finished."""

class Order:
    engine: Any
    queues: Any
    queue: Any  # the last that it used, or None
    last: Any | None  # unless it has finished
    backlog: deque[Any]  # an empty tuple until there has been one
    failure: Any  # which all new work inherits
    pending: int
    accepted: int  # how many Tasks it has ever had
    priority: int
    open: bool
    timed: bool
    traced: bool
    hooked: bool
    has_turn: bool  # whether it may take a queue though others are in line
    def __init__(self, engine: object, priority: int = ..., /) -> None: ...
    def submit(
        self,
        op: Op,
        needs: list[Any] | None = None,
        counter: Any = None,
        unlimited: bool = False,
        /,
    ) -> Any:
        """The one way in for all work: plans a Task, and publishes it if nothing is in the way.

        With `unlimited`, a full Order takes it.

        It calls the subclass's `screen` first if anything is unusual, and its `held` if the
        Task went to the backlog. If it raises, as with `WouldBlock`, it has done nothing.
        """

    def start_on(self, op: Op, stream: int, needs: list[Any] | None, /) -> Any:
        """Runs a launch or a mark on another library's stream, with no checks, and gives its Task.

        None, with nothing done, if it could not start at once.
        """

    def plan(self, op: Op, needs: list[Any] | None, /) -> Any:
        """A Task that knows its hazards. Nothing else knows of it until it is held or published."""

    def hold(self, task: Any, /) -> None:
        """Accepts it into the backlog."""

class Queue:
    consumer: Any
    priority: int
    retired: int
    rpc_until: int  # the last position of a kernel that uses RPC
    dead: bool  # its ring is no longer to be touched
    last: Any | None
    def __init__(self, ring: int, index: int, priority: int, /) -> None: ...
    def completed(self) -> int: ...
    def reap(self) -> None:
        """Retires what has completed, once the subclass's `take_requests` has emptied its RPC."""

    def retire_all(self) -> None: ...
    def task_at(self, position: int, /) -> Any | None:
        """The first Task in flight that ends at this position or later."""

    def tasks(self) -> list[Any]: ...

class Pacer:
    """Under trio its caller checks for cancellation. Under asyncio it does so itself."""

    asyncio_loop: object | None
    current_task: Callable[[Any], object]
    future_type: type[Any]
    budget: int  # calls until other tasks must be let run
    def spend(self) -> bool:
        """False if the budget is spent, or the caller is being cancelled or is asyncio's guest."""

    def offer(self, order: Order, op: Op, /) -> Any:
        """The Op's future if it could be submitted with nothing to await, and else the Op."""

    def launch(self, order: Order, kernel: object, /, *arguments: Any) -> Any:
        """`Table.prepare`, then `offer`. None for what has no Table, or has tentative buffers."""

class Queues:
    """The subclass's `grow` is asked for a queue when none is idle."""

    all: list[Any]  # the first is the shared one
    due: list[Any]
    task_type: type[Any]
    backlog_type: type[Any]
    exposed: dict[Any, Any]
    thread: int
    pending_limit: int  # of each Order
    direct: bool  # whether work may be published with no further checks
    waits_on_device: bool
    shares_streams: bool
    borrowing_limit: int  # of an Order's unfinished work, for more to go to a library's stream
    def start(self, task: Any, /) -> bool:
        """Publishes a Task of a backlog on the queue that suits it. False if it did nothing."""

    def has_idle(self, priority: int, /) -> bool: ...
    def set_level(self, priority: int, limit: int, contended: bool, /) -> None: ...
    def reap_all(self) -> list[Any]:
        """Gives the queues that have halted, or that have a kernel with RPC in flight."""
