"""What a worker tells the driver."""

from typing import NamedTuple

from hsastream import DeviceInfo
from hsastream.bench.origin import Origin
from hsastream.bench.result import Result


class Greeting(NamedTuple):
    device: DeviceInfo
    origin: Origin
    builders: int


class Snapshot(NamedTuple):
    """How far a batch of rows has come."""

    results: list[Result]
    stages: dict[str, float]  # as for the progress bar
    steps: int  # it stands still while a case hangs
    ended: bool
    failure: str | None  # why the worker is of no more use
