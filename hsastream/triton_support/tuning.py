"""Chooses among an autotuner's configs, by timing each on copies of what it writes."""

import copy
import statistics
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from hsastream.api.buffer import Buffer
from hsastream.api.kernel import Bound
from hsastream.args.refusals import as_listed
from hsastream.errors import ArgumentError
from hsastream.interop.tensors import Strided, is_tensor, owning, strided
from hsastream.log import logger
from hsastream.native._launch import unwrap, wrap
from hsastream.triton_support.arguments import Meta, map_members
from hsastream.triton_support.compiled import Slot
from hsastream.triton_support.readiness import Untried
from hsastream.triton_support.source import rules_out_config
from hsastream.triton_support.variants import Variant, Variants

_COMPILERS = 4  # threads at once
_TRIAL_SECONDS = 0.01  # on the device, for each config
_MOST_RUNS = 30
_ALIGNMENT = 256  # to which a copy starts where its original does

Candidate = tuple[Variant, Meta]


def prune(tuner: Any, positional: Meta, named: Meta) -> list[Any]:
    """By the user's `prune_configs_by`."""
    tuner.nargs = positional  # where Triton's method looks for them
    try:
        return list(tuner.prune_configs(named))
    finally:
        tuner.nargs = None


async def compile_all(
    device: Any, configs: list[Any], make: Callable[[Any], Awaitable[Candidate]]
) -> list[tuple[Any, Candidate]]:
    """Those that suit the device and the arguments. If none does, it raises the first's error."""
    made: dict[int, Candidate] = {}
    errors: dict[int, Exception] = {}
    waiting = iter(enumerate(configs))

    async def work() -> None:
        for index, config in waiting:
            try:
                made[index] = await make(config)
            except Exception as error:  # raised below, and not in a group
                errors[index] = error
                if not rules_out_config(error):
                    return

    await unwrap(device).caller().run_all([work] * _COMPILERS)
    for index in sorted(errors):
        if not made or not rules_out_config(errors[index]):
            raise errors[index]
    return [(configs[index], made[index]) for index in sorted(made)]


class Decoys:
    """Copies of the caller's tensors and descriptors, for hooks to work on during trials."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # each with what has that id

    def of(self, meta: Meta) -> Meta:
        return {name: map_members(self._copy, value) for name, value in meta.items()}

    def _copy(self, value: Any) -> Any:
        tensor = unwrap(value) if type(value) is Strided else value
        if not is_tensor(tensor) or not hasattr(tensor, "__deepcopy__"):
            return value
        if id(tensor) not in self._copies:
            other = copy.deepcopy(tensor.detach() if hasattr(tensor, "detach") else tensor)
            if getattr(other, "strides", None) != getattr(tensor, "strides", None):
                raise ArgumentError("to tune with a pre_hook, pass arrays that are contiguous")
            self._copies[id(tensor)] = self._copies[id(other)] = tensor, other
        return self._copies[id(tensor)][1]


class Trials:
    """The trial runs for one key. The caller's memory is only read, so they can stop anywhere."""

    def __init__(self, device: Any, variants: Variants, tuner: Any, grid: Any, uses: Any) -> None:
        self._variants = variants
        self._device, self._tuner, self._grid, self._uses = device, tuner, grid, as_listed(uses)
        self._copies: dict[tuple[int, int], tuple[Buffer, Buffer]] = {}  # with their originals

    async def fastest(self, candidates: list[tuple[Any, Candidate]], ready: bool) -> Any:
        if len(candidates) == 1:
            return candidates[0][0]
        name = self._variants.source.name
        if any(each.compiled.indirect for _, (each, _) in candidates):
            raise ArgumentError(
                f"{name} may write through addresses that it loads or computes, or by assembly, so "
                "trial runs would change your data: pass the function beneath @triton.autotune, "
                "with one config's values as constants"
            )
        if not ready:
            raise Untried(candidates[0][0])
        # Binding checks the arguments before anything is queued.
        checked = [self._bind(*candidate, self._variants.take) for _, candidate in candidates]
        async with self._device.open_stream(
            f"autotune {name}", on_print=lambda message: None, timing=True
        ) as stream:
            try:
                spans = (span for each in checked for span, _ in unwrap(each).op.tensors or ())
                if tensors := list({id(s.tensor): strided(s.tensor) for s in spans}.values()):
                    await stream.run(self._device.external(lambda native: None, reads=tensors))
                times = [await self._time(stream, *candidate) for _, candidate in candidates]
            finally:
                if (last := unwrap(stream).last) is not None:
                    last.when_finished(partial(len, candidates))  # a tensor outlives its readers
        best = candidates[times.index(min(times))][0]
        logger().debug("triton_tuned", kernel=name, config=str(best), seconds=min(times))
        return best

    def _bind(self, variant: Variant, meta: Meta, take: Callable[[Slot, Any], Any]) -> Bound:
        grid = variant.compiled.groups(self._grid, meta)
        arguments = variant.compiled.arguments(meta, take)
        bound: Bound = variant.kernel.bind(*arguments, grid=grid, uses=self._uses)
        return bound

    def _buffer(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            return value
        span = self._variants.reader.span(value)
        return span and wrap(Buffer, owning(span), self._device)

    def _copy_of(self, buffer: Buffer) -> tuple[Buffer, Buffer]:
        """The bytes of a copy, and the buffer's. An argument that is passed twice has one copy."""
        place = address, _ = unwrap(buffer).address, buffer.nbytes
        if place not in self._copies:
            start = address % _ALIGNMENT
            spare = self._device.empty(start + buffer.nbytes, np.uint8, buffer.memory)[start:]
            self._copies[place] = spare, buffer.reshape(-1).view(np.uint8)
        return self._copies[place]

    async def _time(self, stream: Any, variant: Variant, meta: Meta) -> float:
        resets: list[tuple[Buffer, Buffer | None]] = []

        def take(slot: Slot, memory: Any) -> Any:
            buffer, zeroed = self._buffer(memory), slot.name in self._tuner.reset_to_zero
            if not (slot.written or zeroed):
                return buffer
            spare, original = self._copy_of(buffer)
            resets.append((spare, None if zeroed else original))
            return spare.view(buffer.dtype)

        bound = self._bind(variant, meta, take)

        async def launch() -> Any:
            for spare, original in resets:
                await (stream.fill(spare, 0) if original is None else stream.copy(spare, original))
            return await stream.launch(bound)

        await (first := await launch())  # it warms the caches, and shows how many runs fit
        count = min(int(_TRIAL_SECONDS / max(first.duration, 1e-6)) + 1, _MOST_RUNS)
        runs = [await launch() for _ in range(count)]
        await stream.wait_idle()
        return float(statistics.median(run.duration for run in runs))
