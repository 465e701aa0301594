"""What a backend supplies: memory, code, and the consumer of a ring (`native/core/ring.h`).

Each backend's package exports `discover() -> list[DeviceInfo]`, which raises `DeviceUnavailable`
with the reason when it finds none; `hardware_present() -> bool`, which loads no vendor library;
and `open_backend(info, wake_fd, queues) -> Backend`, which will be given at most the rings of
`ring_counts(queues)`.

Methods marked *blocking* are called on worker threads, possibly several at once. The others are
called on the event loop and never wait for a running kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Literal, NamedTuple, final

from hsastream.abi import dlpack
from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import DispatchTemplate, Triple
from hsastream.abi.tiling import ONLY_ON_NVIDIA, Tiling
from hsastream.amdgpu.openmp import KernelEnvironment
from hsastream.compiler.base import Compiler, Image
from hsastream.errors import ArgumentError, GeometryError, LoadError
from hsastream.rpc.requests import Request

# The host can read and write "host" and "kernarg" memory at the device's own addresses, and sees
# a running kernel's writes to it.
Memory = Literal["device", "host", "kernarg"]

DEFAULT_QUEUES = 16  # no backend's own default is larger


class Priority(IntEnum):
    """Of a ring. Streams of each priority have rings of their own."""

    LOW, NORMAL, HIGH = range(3)
    OWN = 3  # of the ring for the device's own copies and fills, which counts as high


def ring_counts(queues: int) -> dict[Priority, int]:
    """The most rings of each priority, if normal streams share this many."""
    few = min(queues, 4)
    return {Priority.OWN: 1, Priority.NORMAL: queues, Priority.HIGH: few, Priority.LOW: few}


@final
@dataclass(frozen=True)
class DeviceInfo:
    """A device that can be opened, as `devices` lists it.

    Attributes:
      backend: ``"hsa"``, ``"cuda"`` or ``"cpu"``.
      index: Its number among the backend's devices.
      name: The vendor's name for it.
      arch: What its code is compiled for, such as ``"gfx942"`` or ``"sm_90"``.
    """

    backend: str
    index: int
    name: str
    arch: str


@final
@dataclass(frozen=True, kw_only=True)
class Limits:
    """What `Device.limits` gives.

    Attributes:
      block: The most work-items in a group, by dimension.
      groups: The most groups in a grid, by dimension.
      items: The most work-items in a grid, by dimension.
      shared_bytes: The most shared memory for a group, static and dynamic together.
      warp_size: The work-items in a warp, or wave.
      compute_units: How many compute units, multiprocessors or cores it has.
      memory_bytes: The size of its memory.
      cache_bytes: The size of its last-level cache.
    """

    block: Triple
    groups: Triple
    items: Triple
    shared_bytes: int
    warp_size: int
    compute_units: int
    memory_bytes: int
    cache_bytes: int


# While a device is being opened, the most queues that it may have. Discovering devices can start a
# driver that has to know this then.
queues_wanted = ContextVar("queues_wanted", default=DEFAULT_QUEUES)


@dataclass(frozen=True)
class Fault:
    """Why a ring halted. A fatal fault loses the device, and halts every ring."""

    reason: str
    fatal: bool
    uncertain: int = 0  # how many positions after the first uncompleted one may be at fault instead
    interrupted: bool = False  # whether `Consumer.interrupt` was the only cause


class Rpc(IntFlag):
    """What a kernel may ask of the host. A kernel with none of these pays nothing for them."""

    NONE = 0
    PRINTS = 1  # printf or assert, or the backend's own services, such as enqueuing kernels
    # It can fail without halting its ring (`Call`, `Abort`), so what follows it waits on the host.
    CALLS = 2
    EXCLUSIVE = 4  # it must not run beside another such kernel of its program


# What connects a kernel to one ring's RPC: 64-bit words, each with its offset among the arguments.
Link = tuple[tuple[int, int], ...]
POSITION = 2**64 - 1  # in a link, this word stands for the launch's position in the ring


class Unplaced:
    """Stands for the address of a variable that has none that we can learn."""


class Global(NamedTuple):
    """A device variable that a kernel's code reaches without any argument."""

    address: int | Unplaced  # as `Program.variable` gives it
    size: int
    writes: bool  # False only if the kernel cannot change it


class Entry(ABC):
    """A loaded kernel."""

    info: KernelInfo
    partial_groups: bool = False  # whether the grid may end in a group that is not full
    global_offsets: bool = False  # whether it adds OpenCL's global offset to its indices
    environment: KernelEnvironment | None = None  # if it is an OpenMP target region
    rpc: Rpc = Rpc.NONE
    links_each_launch: bool = False  # whether its link serves only the position that it is for
    hidden_state: bool = True  # whether it may reach memory through no argument, as with globals
    may_wait: bool = False  # whether it must stay out of a batch, as it may spin on memory
    supplied: tuple[int, ...] = ()  # the values of leading 8-byte arguments that no user passes
    wide_slots: bool = False  # whether a narrower scalar is passed in the low bytes of eight
    # How it is launched. A loaded kernel has these from its code, and `launched` gives others.
    cooperative: bool = False  # whether all its groups run at once, and so can wait for each other
    cluster: Triple | None = None  # how many groups make a cluster
    needs_cluster: bool = False  # whether its code requires clusters, of whatever size
    takes_turns: bool = False  # whether it must not run beside another such kernel of its device

    @abstractmethod
    def template(self) -> DispatchTemplate:
        """The dispatch packet and the whole kernarg block. The core adds the explicit arguments."""

    def globals(self) -> Sequence[Global]:
        """The variables that it may use. Launches are ordered by them, as by their arguments."""
        return ()

    def launched(self, *, cooperative: bool, cluster: Triple | None) -> "Entry":
        """A copy that is launched in this other way. Raises `LoadError` with the reason."""
        raise LoadError("this device has no cooperative launches and no clusters")

    def resident_groups(self, block: int, shared: int) -> int:
        """How many groups of so many work-items can run at once. Any thread.

        `shared` is the dynamic shared memory, and both fit the limits. Raises `GeometryError` if
        the device would refuse any such launch.
        """
        raise GeometryError("this device has no cooperative launches")

    def tensor_map(self, tiling: Tiling, address: int) -> bytes:
        """The descriptor, as this kernel's device encodes it. Raises `ArgumentError`."""
        raise ArgumentError(ONLY_ON_NVIDIA)


class Loaded(ABC):
    @abstractmethod
    def unload(self) -> None:
        """*Blocking.* None of its work is in flight."""


class Step(NamedTuple):
    """One launch, copy, fill or external call of a graph."""

    entry: Entry | None  # of a launch
    image: bytes  # the packet, which may be empty, then the kernarg block with all its arguments
    after: tuple[int, ...]  # the earlier steps that it must follow
    # What each replay supplies: an offset in the image, one in the replay's values, and a size.
    patches: tuple[tuple[int, int, int], ...] = ()
    pattern: tuple[int, int] = (0, 0)  # of a fill: its address in "host" memory, and its size
    call: Callable[[int], object] | None = None  # queues a library's work on this native stream


class Replay(Loaded):
    """A graph in the backend's own form. Its programs stay loaded while it is in flight."""

    refused: Sequence[int] = ()  # the calls that could not be captured, which make it useless

    @abstractmethod
    def image(self, values: bytes) -> bytes:
        """One packet and its block, which run all of it at one position. It may be timed."""

    @abstractmethod
    def build(self) -> bool:
        """*Blocking.* One that holds calls may run only after this has returned True."""


class Program(Loaded):
    """Loaded code."""

    entries: Sequence[Entry]

    @abstractmethod
    def variable(self, name: str) -> tuple[int, int] | None:
        """The address and size of a device global, if there is one of that name."""

    def finalise(self) -> None:
        """*Blocking.* Does the part of `unload` that needs an open device. Its variables remain."""


class Reach(NamedTuple):
    """Memory that a checked launch was given: an argument, one of `uses=`, or a global."""

    address: int
    size: int
    item_size: int
    writable: bool
    label: str  # as a report names it, such as "y (parameter 2)"; empty for a global
    # The address of a byte for each of its own, which is not 0 once that has been written. The
    # launch keeps these up to date. It is 0 if all of them count as written.
    written: int
    concurrent: bool  # whether the host or another launch may write it meanwhile


class Inspection(ABC):
    """Watches each access of one launch, and halts the ring at the first that is wrong."""

    image: bytes  # to publish in place of the launch's own

    @abstractmethod
    def finding(self, describe: Callable[[int], str | None]) -> str | None:
        """The report, if it halted the ring. `describe` names the buffer around an address."""


class Consumer(ABC):
    """What runs one ring's packets."""

    stream: int = 0  # the vendor's handle of its own, if the backend `shares_streams`

    @abstractmethod
    def times(self, position: int) -> tuple[float, float]:
        """The device's start and end of a timed packet, in seconds on the `time.monotonic` scale.

        Called once, after the packet completed and before its slot is reused.
        """

    @abstractmethod
    def connect(self, entry: Entry, position: int) -> Link:
        """Readies this ring for a kernel that uses RPC, which is about to take `position`.

        The core keeps the link for later launches, unless the entry `links_each_launch`. If the
        ring then has no room, `position` may go to other work. The core may also empty the packet
        after a fault. Raises `OutOfMemory` or `DeviceUnavailable`.
        """

    @abstractmethod
    def take(self) -> list[Request]:
        """Some of what this ring's kernels have asked, in order; never more than about 1 MB.

        The core calls this after each write to the wake descriptor while a kernel that uses RPC is
        in flight, unless the running kernel's hook is behind: that kernel must then come to wait.
        It calls it before it retires such a kernel, or when its ring has halted (also fatally),
        until the result is empty or has a later position. Once the result is empty, the backend
        writes to the wake descriptor as soon as there is more.
        """

    def has_room(self) -> bool:
        """Whether the driver would be given another packet without waiting for the device."""
        return True

    def hand_over(self, position: int) -> bool:
        """Waits briefly until the driver has a published position. False if it has not yet."""
        return False

    def hold_foreign_stream(self, stream: int | None, position: int) -> bool:
        """Makes another library's stream, in DLPack's terms, wait for a published position.

        False if the backend cannot, and the host has to wait.
        """
        return False

    def interrupt(self, first: int, last: int) -> bool:
        """Tries to end the running kernel, if it is at one of these positions, and halt the ring.

        It may take many tries. False if the backend cannot.
        """
        return False

    @abstractmethod
    def fault(self) -> Fault:
        """Why the ring is halted."""

    @abstractmethod
    def restart(self) -> None:
        """Go on after a fault that was not fatal, from the first position not completed.

        The core has emptied the packet that failed and those that depended on it. It may have
        published more since the fault.
        """


class Backend(ABC):
    """An open device."""

    info: DeviceInfo
    limits: Limits
    compiler: Compiler
    default_queues: int = 8  # for normal streams, unless the user gives a number
    unified_memory: bool = False  # whether the host can also reach "device" memory
    waits_on_device: bool = False  # whether its rings take HS_WAIT packets
    times_submission: bool = False  # whether an idle device's timestamps include the host's delays
    worth_polling: bool = True  # whether a waiter that polls takes no core from the kernels
    releases_when_idle: bool = False  # whether unloading and unpinning wait for running kernels
    contains_traps: bool = True  # whether a trap fails only its stream, or else loses the device
    replays: bool = False  # whether it has `replay`; if not, a graph is its packets in a row
    shares_streams: bool = False  # whether its rings can `borrow` another library's stream
    dlpack_device: tuple[int, int] = (dlpack.CPU, 0)  # of "device" memory
    guard_bytes: int = 4096  # on each side of a checked buffer; 0 leaves its bounds to a tool
    checking_options: tuple[str, ...] = ("-lineinfo",)  # for each compile of a checking device
    isolates_buffers: bool = True  # whether a checked buffer needs an allocation to itself

    def start_checking(self) -> None:  # noqa: B027
        """*Blocking.* The device is for finding bugs. It has yet to compile or allocate."""

    def inspect(self, entry: Entry, image: bytes, reach: Sequence[Reach]) -> Inspection | None:
        """Readies a launch whose turn has come, if this backend can see a kernel's accesses.

        The core keeps the result until the launch has finished. Raises `OutOfMemory`.
        """
        return None

    def replay(self, steps: Sequence[Step]) -> Replay:
        """None of the steps uses RPC. Each call is made here, to capture what it queues."""
        raise NotImplementedError(f"{self.info.backend} has no graphs of its own")

    def import_stream(self) -> int | None:
        """The stream to name to a producer's `__dlpack__`."""
        return None

    def new_stream(self) -> int:
        """*Blocking.* A stream of the vendor's for external calls, until `close`.

        It is never destroyed, as a library's allocator may remember it. A later device reuses it.
        """
        raise NotImplementedError(f"{self.info.backend} has no streams of a vendor's")

    def mark_stream(self, stream: int) -> Callable[[], None] | None:
        """Notes how far a vendor's stream, as the calling thread knows it, has been given work.

        The result is *blocking*, and is called once. It waits for that work, whose writes ours then
        sees. None means that there is nothing to wait for. Both may raise `DeviceLost`.
        It raises `ArgumentError` rather than disturb a capture. Any thread, even after `close`.
        """
        raise NotImplementedError(f"{self.info.backend} has no streams of a vendor's")

    def prepare_export(self) -> None:  # noqa: B027
        """Another library is about to reach device memory. It may block briefly."""

    def is_peer(self, other: "Backend") -> bool:
        """Whether each of the two could reach the other's "device" memory, once it is admitted.

        Its rings then take copies with `HS_PEER_MEMORY`. Such a copy must see all that the other's
        kernels had written before the other last began a copy into "host" memory.
        """
        return False

    def admit(self, peer: "Backend", address: int) -> bool:
        """*Blocking.* Lets a peer reach this "device" allocation. False if the driver refuses."""
        return False

    @abstractmethod
    def allocate(self, size: int, memory: Memory) -> int:
        """A page-aligned address, or `OutOfMemory`. Any thread.

        `size` is a multiple of 64 KiB. After `start_checking` it may be anything, if the backend
        `isolates_buffers`, and addresses need only be multiples of 128.
        """

    @abstractmethod
    def free(self, address: int, size: int, memory: Memory) -> None:
        """*Blocking.* Also works after `close`: NumPy views of a buffer may outlive the device."""

    @abstractmethod
    def load(self, image: Image) -> Program:
        """*Blocking.* Raises `LoadError`."""

    @abstractmethod
    def consume(self, ring: int, priority: Priority = Priority.NORMAL) -> Consumer:
        """Serve the `hs_ring` at this address until `close`, ahead of rings of lower priority.

        Raises `DeviceUnavailable` or `OutOfMemory`.
        """

    @abstractmethod
    def close(self, *, stuck: bool) -> None:
        """*Blocking.* Stop the threads and release the queues; the runtime stays initialised.

        With `stuck`, a kernel may still run or the device is lost: return promptly, start no more
        packets, never write to the wake descriptor again, and keep all that a kernel may be using.
        The core keeps its rings, memory and programs too.
        """

    @abstractmethod
    def has_stopped(self) -> bool:
        """*Blocking*, but for no kernel. After a stuck close: whether all its work has ended.

        The core then frees, unloads and closes as usual. Raises `DeviceLost` if it never may.
        """
