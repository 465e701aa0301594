"""What all launches of one Triton function share, and the way from its decorators to a variant."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from hsastream.args.refusals import describe
from hsastream.direct.gpu import Gpu
from hsastream.errors import ArgumentError
from hsastream.interop.foreign import ForeignStreams, Streams
from hsastream.interop.tensors import Strided, is_tensor
from hsastream.native._launch import Span, unwrap
from hsastream.triton_support import tuning
from hsastream.triton_support.arguments import CONSTANTS, Meta, generalise, map_members, members
from hsastream.triton_support.choices import Choices, StoredChoice
from hsastream.triton_support.on_device import DeviceVariants
from hsastream.triton_support.on_gpu import GpuVariants
from hsastream.triton_support.readiness import Untried, wait_for_data
from hsastream.triton_support.source import Source, hashable, is_tuner
from hsastream.triton_support.unknowns import conceal, reveal
from hsastream.triton_support.variants import Compilers, Variant, Variants

T = TypeVar("T")


class PerOwner(dict[Any, T]):
    """By Engine or `Gpu`. A function outlives devices, so a new owner clears out closed ones."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __missing__(self, owner: Any) -> T:
        if type(owner) is not Gpu:
            owner.check_open()
        for other in list(self):
            if type(other) is not Gpu and other.closed:
                self.pop(other, None)
        return self.setdefault(owner, self._make(owner))


@dataclass
class Request:
    device: Any  # None for the direct call
    variants: Variants
    positional: tuple[str, ...]  # the names of the arguments that were given so
    grid: Any
    uses: Any
    examples: Meta = field(default_factory=dict)  # by the name of a placeholder's parameter
    streams: Streams = field(default_factory=Streams)  # the tensors' libraries', at the call
    binds: bool = False
    decoys: tuning.Decoys | None = None  # while it is for a trial
    conditions: list[object] | None = None  # for a launch on a stream: see `wait_for_data`

    def spans(self, values: Iterable[Any]) -> list[Span]:
        """The memory among these values and in `uses`."""
        spans = []
        for value in members((*values, *(self.uses or ()))):
            with suppress(ArgumentError):  # `resolve` names the parameter
                spans.append(self.variants.reader.span(value))
        return list(filter(None, spans))


class Function:
    """It is kept on the Triton function, and goes with that."""

    def __init__(self, function: Any, open_device: Any) -> None:
        self.source = Source(function)
        self.variants: PerOwner[Variants] = PerOwner(partial(self._variants_on, {}))
        self.choices = Choices()
        self.gpu: Gpu | None = None  # of the latest direct call
        self.kernels: dict[Hashable, Any] = {}  # as users know them, by their constants
        self._open_device = open_device

    def _variants_on(self, compilers: Compilers, owner: Any) -> Variants:
        kind = GpuVariants if type(owner) is Gpu else DeviceVariants
        return kind(self.source, compilers, owner)

    async def descend(self, request: Request, meta: Meta, depth: int) -> tuple[Variant, Meta]:
        """Through the layers from `depth` on. Placeholders stay in the `Meta` that it returns."""
        variants, examples = request.variants, request.examples
        for below, layer in enumerate(self.source.layers[depth:], depth + 1):
            if is_tuner(layer):
                config = await self._config(request, layer, meta, below)
                meta = self._configure(request, layer, config, meta)
            else:
                shown = conceal(as_tensors(meta))
                for name, heuristic in layer.values.items():
                    shown[name] = value = heuristic(shown)
                    meta[name] = reveal(value)
        simplify = variants.reader.simplify
        general = {name: generalise(each, simplify(each)) for name, each in examples.items()}
        # While this waits, another task may change a descriptor.
        meta = {name: map_members(lambda each: each, value) for name, value in meta.items()}
        return await variants.get(request.device, meta | general), meta

    def _configure(self, request: Request, tuner: Any, config: Any, meta: Meta) -> Meta:
        meta = meta | config.all_kwargs()
        hooks = [config.pre_hook] if config.pre_hook else []
        if request.decoys is not None:
            hooks += [tuner.pre_hook] if tuner.user_defined_pre_hook else []
            meta = request.decoys.of(meta) if hooks else meta
        elif hooks and request.binds and any(map(is_tensor, as_tensors(meta).values())):
            raise ArgumentError(
                f"{self.source.name} has a pre_hook, and what that does to a tensor would not be "
                "repeated: launch it without binding, or queue what the hook does yourself"
            )
        for hook in hooks:
            hook(conceal(as_tensors(meta)))
        return meta

    def tuning_key(self, variants: Variants, depth: int, meta: Meta) -> Hashable:
        """For the tuner above `depth`: the values that it names, and the dtypes of all memory."""
        key: list[Any] = [variants.place, depth]
        for name in self.source.parameters:
            values = [variants.reader.plain(each) for each in members(meta.get(name))]
            key.append(tuple(each.dtype for each in values if type(each) is Span))
            if name in self.source.layers[depth - 1].keys:
                key.append(CONSTANTS.exactly(*(each for each in values if type(each) is not Span)))
                if not hashable(key[-1]):
                    problem = f"an autotuner's key must be hashable, not {describe(meta[name])}"
                    raise ArgumentError(f"{self.source.name}, parameter {name}: {problem}")
        return tuple(key)

    async def _config(self, request: Request, tuner: Any, meta: Meta, depth: int) -> Any:
        variants = request.variants
        key = self.tuning_key(variants, depth, meta | request.examples)

        async def choose() -> Any:
            if (config := self.choices.recall(key)) is None:
                config = await self._choose(request, tuner, meta, depth)
                self.choices.remember(key, config)
            tuner.best_config = config
            return config

        if isinstance(variants, DeviceVariants):
            try:
                return await variants.tunings.get(request.device, key, choose)
            except Untried as untried:
                return untried.config
        assert isinstance(variants, GpuVariants)
        with variants.lock:
            return await choose()

    async def _choose(self, request: Request, tuner: Any, meta: Meta, depth: int) -> Any:
        configs, variants = tuner.configs, request.variants
        if len(configs) > 1:
            sample, defaults = as_tensors(meta | request.examples), self.source.defaults
            positional = {name: sample.pop(name) for name in request.positional}
            named = {n: v for n, v in sample.items() if n not in defaults or v is not defaults[n]}
            configs = tuning.prune(tuner, positional, named)
        if len(configs) == 1:
            return configs[0]
        stored = StoredChoice(variants, depth, configs, meta | request.examples)
        if (config := await variants.run_blocking(request.device, stored.load)) is None:
            config = await self._tune(request, tuner, configs, meta, depth)
            await variants.run_blocking(request.device, partial(stored.save, config))
        return config

    async def _tune(
        self, request: Request, tuner: Any, configs: list[Any], meta: Meta, depth: int
    ) -> Any:
        variants = request.variants
        if not isinstance(variants, GpuVariants):
            await unwrap(request.device).part(ForeignStreams).wait_on_host(request.streams)
            return await self._race(request, tuner, configs, meta, depth)

        async def race(device: Any) -> Any:
            there = replace(request, device=device, variants=self.variants[unwrap(device).engine])
            return await self._race(there, tuner, configs, meta, depth)

        variants.gpu.drain(request.spans(meta.values()), f"the tuning of {self.source.name}")
        return variants.on_device(self._open_device, race)

    async def _race(
        self, request: Request, tuner: Any, configs: list[Any], meta: Meta, depth: int
    ) -> Any:
        trial = replace(request, decoys=request.decoys or tuning.Decoys())
        conditions = request.conditions
        ready = conditions is None or await wait_for_data(request.spans(meta.values()), conditions)

        async def make(config: Any) -> tuning.Candidate:
            configured = self._configure(trial, tuner, config, meta)
            variant, whole = await self.descend(trial, configured, depth)
            return variant, whole | request.examples

        candidates = await tuning.compile_all(request.device, configs, make)
        trials = tuning.Trials(request.device, request.variants, tuner, request.grid, request.uses)
        return await trials.fastest(candidates, ready)


def as_tensors(meta: Meta) -> Meta:
    """A copy for the user's functions, which may ask a strided tensor for its strides."""
    return {name: unwrap(each) if type(each) is Strided else each for name, each in meta.items()}
