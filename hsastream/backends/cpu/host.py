"""What Linux says of the processor."""

import os
from pathlib import Path

_MODEL_FIELDS = (
    *("model name", "vendor_id", "cpu family", "model", "flags"),  # x86-64
    *("CPU implementer", "CPU part", "Features"),  # aarch64
)


def model() -> dict[str, str]:
    """The fields of the first processor that decide what `-march=native` means."""
    first = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
    fields = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields if key.strip() in _MODEL_FIELDS}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cache_bytes() -> int:
    """The size of the largest cache, or 0 where Linux does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    kibibytes = (int(size.read_text(encoding="ascii").strip().removesuffix("K")) for size in sizes)
    return max(kibibytes, default=0) * 1024
