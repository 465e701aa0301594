"""What LLVM's OpenMP device runtime expects of a launcher, and how it sizes a launch."""

import struct
from dataclasses import dataclass

from hsastream.errors import LoadError

KERNEL_SUFFIX = "_kernel_environment"
DEVICE_ENVIRONMENT = "__omp_rtl_device_environment"
MEMORY_POOL = "__omp_rtl_device_memory_pool"
NO_LAUNCH_ENVIRONMENT = (1 << 64) - 1
LAUNCH_ENVIRONMENT_BYTES = 256  # padded, so that a reduction buffer can follow
NEWEST_LLVM = 22
ADVICE = f"Build it with clang 19 to {NEWEST_LLVM}."

_KERNEL = struct.Struct("<2xBx6i20x")
_DEVICE = struct.Struct("<4IQ16xQ")
_MODES = {1: "generic", 2: "spmd", 3: "generic-spmd"}
_DEFAULT_THREADS = 256


@dataclass(frozen=True)
class KernelEnvironment:
    """What the compiler recorded of a target region. A bound of 0 or less is unset."""

    mode: str = "spmd"
    min_threads: int = 0
    max_threads: int = 0
    max_teams: int = 0
    reduction_bytes: int = 0  # of the buffer through which teams combine their results


@dataclass(frozen=True, eq=False)  # hashed by identity, which is faster; `teams` interns them
class Teams:
    """A loop's trip count and clauses, with the environment's settings when they were given."""

    trip_count: int | None = None
    num_teams: int | None = None
    thread_limit: int | None = None
    most_teams: int | None = None
    most_threads: int | None = None
    teams_per_unit: int = 4
    fewest_threads: int = 32
    reuse_teams: bool = True

    def __repr__(self) -> str:
        given = (
            (name, getattr(self, name)) for name in ("trip_count", "num_teams", "thread_limit")
        )
        return f"teams({', '.join(f'{name}={n}' for name, n in given if n is not None)})"


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What a device allows one kernel."""

    threads: int
    teams: int
    compute_units: int
    warp_size: int


def kernel_environment(name: str, data: bytes) -> KernelEnvironment:
    if len(data) != _KERNEL.size or data[2] not in _MODES:
        raise LoadError(
            f"expected the OpenMP environment of {name} to have {_KERNEL.size} bytes and a mode "
            f"from 1 to 3, but it has {len(data)} that begin {data[:4].hex()}. {ADVICE}"
        )
    mode, min_threads, max_threads, min_teams, max_teams, size, length = _KERNEL.unpack(data)
    if min_teams == -1:  # a region with no teams construct, which each team would run in full
        max_teams = 1
    reduction = max(size, 0) * max(length, 0)
    return KernelEnvironment(_MODES[mode], min_threads, max_threads, max_teams, reduction)


def launch_environment(reduction_buffer: int) -> bytes:
    """It starts with two counters, which the last team of each launch sets back to 0."""
    return struct.pack("<8xQ", reduction_buffer).ljust(LAUNCH_ENVIRONMENT_BYTES, b"\0")


def device_environment(*, count: int, index: int, clock_hertz: int, waves: int) -> bytes:
    return _DEVICE.pack(0, count, index, 0, clock_hertz, waves)


def memory_pool(address: int, size: int) -> bytes:
    return struct.pack("<QQ", address, size)


def _least(*bounds: int | None) -> int:
    return min(bound for bound in bounds if bound is not None and bound > 0)


def _threads(asked: Teams, kernel: KernelEnvironment, capacity: Capacity) -> int:
    if asked.thread_limit is None:
        wanted = max(_DEFAULT_THREADS, kernel.min_threads)
    else:  # in generic mode, the thread that runs the serial code has a wave to itself
        wanted = asked.thread_limit + (capacity.warp_size if kernel.mode == "generic" else 0)
    return _least(wanted, kernel.max_threads, capacity.threads, asked.most_threads)


def _spread(trip_count: int, teams: int, threads: int, fewest: int) -> int:
    """A loop too short to fill `teams` gets smaller teams, and so more of them."""
    if trip_count < teams * fewest:
        return min(threads, fewest)
    return min(threads, 1 << (-(-trip_count // teams) - 1).bit_length())


def shape(
    asked: Teams, kernel: KernelEnvironment, capacity: Capacity, threads: int | None = None
) -> tuple[int, int]:
    """How many teams, and threads in each. `threads`, if given, is not open to change."""
    chosen = threads is not None or asked.thread_limit is not None
    threads = threads or _threads(asked, kernel, capacity)
    # A constant num_teams clause reaches LLVM's plugin from the host code, and us from the kernel.
    if asked.num_teams or kernel.max_teams > 0:
        return _least(asked.num_teams, kernel.max_teams, capacity.teams, asked.most_teams), threads
    default = capacity.compute_units * asked.teams_per_unit
    teams = asked.trip_count or default
    if asked.trip_count and kernel.mode == "spmd":
        if not chosen:
            threads = _spread(asked.trip_count, default, threads, asked.fewest_threads)
        teams = -(-asked.trip_count // threads)
    reused = default if asked.reuse_teams else None
    return _least(teams, reused, capacity.teams, asked.most_teams), threads
