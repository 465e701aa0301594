"""Uploads and downloads of NumPy arrays from 256 bytes to 256 MiB, beside the peer."""

import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import run_heats
from hsastream.bench import copies

if __name__ == "__main__":
    trio.run(run_heats, __doc__, copies.heats)
