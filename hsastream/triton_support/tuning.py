"""Chooses among an autotuner's configs, by timing each on copies of what it writes."""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from hsastream.api.buffer import Buffer
from hsastream.api.kernel import Bound
from hsastream.args.refusals import as_listed
from hsastream.errors import ArgumentError
from hsastream.interop.tensors import owning, strided
from hsastream.log import logger
from hsastream.native._launch import unwrap, wrap
from hsastream.triton_support.source import rules_out_config
from hsastream.triton_support.variants import Meta, Variant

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


class Trials:
    """The trial runs for one key. The caller's memory is only read, so they can stop anywhere."""

    def __init__(self, device: Any, tuner: Any, grid: Any, uses: Any) -> None:
        self._device, self._tuner, self._grid, self._uses = device, tuner, grid, as_listed(uses)
        self._copies: dict[tuple[int, int], tuple[Buffer, Buffer]] = {}  # with their originals

    async def fastest(self, candidates: list[tuple[Any, Candidate]]) -> Any:
        if len(candidates) == 1:
            return candidates[0][0]
        variant, meta = candidates[0][1]
        name = variant.kernel.name
        if any(each.indirect for _, (each, _) in candidates):
            raise ArgumentError(
                f"{name} may write through addresses that it loads or computes, so trial runs "
                "would change your data: pass the function beneath @triton.autotune, with one "
                "config's values as constants"
            )
        # Binding checks the arguments before anything is queued.
        checked = [self._bind(*candidate) for _, candidate in candidates]
        async with self._device.open_stream(
            f"autotune {name}", on_print=lambda message: None, timing=True
        ) as stream:
            try:
                if tensors := [strided(s.tensor) for s, _ in unwrap(checked[0]).op.tensors or ()]:
                    await stream.run(self._device.external(lambda native: None, reads=tensors))
                times = [await self._time(stream, *candidate) for _, candidate in candidates]
            finally:
                if (last := unwrap(stream).last) is not None:
                    last.when_finished(partial(len, meta))  # a tensor outlives its readers
        best = candidates[times.index(min(times))][0]
        logger().debug("triton_tuned", kernel=name, config=str(best), seconds=min(times))
        return best

    def _bind(self, variant: Variant, meta: Meta, copies: Meta | None = None) -> Bound:
        grid = self._grid(meta) if callable(self._grid) else self._grid
        arguments = variant.arguments(meta | (copies or {}))
        return variant.kernel.bind(*arguments, grid=grid, uses=self._uses)

    def _buffer(self, value: Any) -> Any:
        if isinstance(value, Buffer | int | float | np.generic):
            return value
        span = unwrap(self._device).engine.adopt(value)
        return span and wrap(Buffer, owning(span), self._device)

    def _copy_of(self, buffer: Buffer) -> tuple[Buffer, Buffer]:
        """The bytes of a copy, and the buffer's. An argument that is passed twice has one copy."""
        place = address, _ = unwrap(buffer).address, buffer.nbytes
        if place not in self._copies:
            start = address % _ALIGNMENT
            copy = self._device.empty(start + buffer.nbytes, np.uint8, buffer.memory)[start:]
            self._copies[place] = copy, buffer.reshape(-1).view(np.uint8)
        return self._copies[place]

    async def _time(self, stream: Any, variant: Variant, meta: Meta) -> float:
        buffers = {name: self._buffer(meta[name]) for name in variant.passed}
        zeroed = self._tuner.reset_to_zero
        types: Mapping[str, Any] = unwrap(variant.kernel.module).catalogue.declared
        [declaration] = types.values()
        pairs = {
            each.name: self._copy_of(buffers[each.name])
            for each in declaration.types
            if each.pointer and (not each.const or each.name in zeroed)
        }
        copies = {name: copy.view(buffers[name].dtype) for name, (copy, _) in pairs.items()}
        bound = self._bind(variant, meta, buffers | copies)

        async def launch() -> Any:
            for name, (copy, original) in pairs.items():
                await (stream.fill(copy, 0) if name in zeroed else stream.copy(copy, original))
            return await stream.launch(bound)

        await (first := await launch())  # it warms the caches, and shows how many runs fit
        count = min(int(_TRIAL_SECONDS / max(first.duration, 1e-6)) + 1, _MOST_RUNS)
        runs = [await launch() for _ in range(count)]
        await stream.wait_idle()
        return float(statistics.median(run.duration for run in runs))
