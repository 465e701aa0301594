"""Launch and await by the kernel's length, and what a wait costs the processor and timers."""

import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import run_heats
from hsastream.bench import waits

if __name__ == "__main__":
    trio.run(run_heats, __doc__, waits.heats)
