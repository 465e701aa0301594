"""Seven kernels in turn, with new arguments and a wait each step, beside the peer and its graph."""

import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import run_heats
from hsastream.bench import chain

if __name__ == "__main__":
    trio.run(run_heats, __doc__, chain.heats)
