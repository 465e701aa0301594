"""What a user's `case` returns, and how it is checked without changing the user's data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from hsastream import Buffer, Device
from hsastream.bench.callbacks import Callback
from hsastream.bench.restoring import (
    as_buffer,
    distinct,
    given_writes,
    restoring,
    tensors_of,
    variables_of,
    writes_of,
)
from hsastream.bench.sampling import Target, launches_of, steps_of
from hsastream.native._launch import unwrap

_POISON = 0xFF  # NaN in every float type, and -1 or the largest value in an integer


@final
@dataclass(frozen=True)
class Case:
    """What the ``case`` of `sweep` or `tune` may return in place of a bare launch.

    Attributes:
      target: The `Bound`, `External` or `Graph` to time.
      outputs: The buffers or tensors that ``check`` gets. The default is all that it may write.
      poison: Whether the outputs are filled with ``0xFF`` bytes before the check's run. It shows
        up items that are not written. Pass True only if the target reads none of the outputs.
      bytes: What one run moves.
      flops: The floating-point operations of one run.
    """

    target: Target
    _: KW_ONLY
    outputs: Sequence[Any] | None = None
    poison: bool = False
    bytes: float | None = None
    flops: float | None = None

    def written(self) -> list[Buffer]:
        """The `outputs`, or else the buffers that the target may write."""
        if self.outputs is None:
            return _writes(self.target)
        return [as_buffer(launches_of(self.target)[0], each) for each in _declared(self)]


def _declared(case: Case) -> list[Any]:
    if case.outputs is None:
        return []
    return [case.outputs] if hasattr(case.outputs, "__dlpack__") else list(case.outputs)


def _writes(target: Target) -> list[Buffer]:
    launches = launches_of(target)
    fixed = (each for launch in launches for each in writes_of(launch))
    return distinct([*fixed, *given_writes(launches, steps_of(target))])


def _writable(case: Case) -> list[Buffer]:
    return [each for each in case.written() if not unwrap(each).read_only]


def restoring_writes(device: Device, case: Case) -> AbstractAsyncContextManager[None]:
    launches = launches_of(case.target)
    outputs = () if case.outputs is None else _writable(case)
    changed = distinct([*_writes(case.target), *variables_of(launches), *outputs])
    declared = [each for each in _declared(case) if not isinstance(each, Buffer)]
    return restoring(device, changed, tensors_of(steps_of(case.target)) + declared)


def _alike(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Two right answers may differ in their rounding."""
    if before.dtype.kind not in "fc":
        return before.tobytes() == after.tobytes()
    with np.errstate(all="ignore"):
        return bool(np.abs(after - before).max(initial=0) <= 0.01 * np.abs(after).max(initial=0))


def clearable(case: Case) -> dict[int, Buffer]:
    """By their places. Among several, integers could be counts, indices or addresses to read."""
    outputs = {at: each for at, each in enumerate(case.written()) if not unwrap(each).read_only}
    if case.outputs is not None or len(outputs) == 1:
        return outputs
    return {at: each for at, each in outputs.items() if each.dtype.kind in "fc"}


async def check_outputs(
    device: Device,
    case: Case,
    check: Callback,
    params: Mapping[str, Any],
    cleared: Sequence[Buffer] = (),
) -> bool:
    """Raises unless the check passes. False if the outputs held that answer before the run."""
    outputs = case.written()
    filled, byte = (outputs, _POISON) if case.poison else (cleared, 0)
    before = [] if filled else [await output.download() for output in outputs]
    async with device.open_stream("check") as stream:
        for output in filled:
            await stream.fill(output.reshape(-1).view(np.uint8), byte)
        await stream.launch(case.target)
    after = [await output.download() for output in outputs]
    changed = not before or not all(map(_alike, before, after))
    verdict = await check.result(params, *after)
    if verdict is not None and not np.all(verdict):
        raise AssertionError("the check failed")
    return changed
