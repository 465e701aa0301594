"""Takes a launch's arguments through a Triton function's heuristics and autotuners to a variant."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from hsastream.args.refusals import as_listed, describe
from hsastream.engine.engine import Engine
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Placeholder
from hsastream.interop.foreign import ForeignStreams, Streams
from hsastream.interop.tensors import Strided
from hsastream.native._launch import Op, specialisation, unwrap
from hsastream.triton_support import tuning
from hsastream.triton_support.arguments import Mode, Pointer, generalise, mode_of
from hsastream.triton_support.source import Source, hashable, is_tuner
from hsastream.triton_support.variants import Meta, Variant, Variants

T = TypeVar("T")

_MOST_LAUNCHERS = 256  # for one function. Forgetting one loses no compiled code


class _PerDevice(dict[Engine, T]):
    """A function outlives its devices, so each new device clears out those that have closed."""

    def __init__(self, make: Callable[[Engine], T]) -> None:
        self._make = make

    def __missing__(self, device: Engine) -> T:
        device.check_open()
        for other in list(self):
            if other.closed:
                self.pop(other, None)
        made = self[device] = self._make(device)
        return made


class Function:
    """What all kernels of one Triton function share. It is kept on that, and goes with it."""

    def __init__(self, function: Any) -> None:
        self.source = Source(function)
        self.variants = _PerDevice(partial(Variants, self.source))
        self.launcher = functools.lru_cache(_MOST_LAUNCHERS, typed=True)(partial(Launcher, self))

    @classmethod
    def of(cls, function: Any) -> "Function":
        attributes = getattr(function, "__dict__", {})
        known: Function | None = attributes.get("hsastream")
        return known or attributes.setdefault("hsastream", cls(function))


class _Plan:
    """All that a launch needs, once one with the same key has been worked out."""

    def __init__(self, variant: Variant, meta: Meta, given: tuple[str, ...]) -> None:
        self.prepare: Callable[..., Op] = unwrap(variant.kernel).prepare
        self.meta = {name: value for name, value in meta.items() if name not in given}
        fixed = [name for name in variant.passed if name not in given]
        self.fixed = tuple(meta[name] for name in fixed)
        # It picks what the kernel takes from among the arguments, followed by `fixed`.
        self.pick = _picker([[*given, *fixed].index(name) for name in variant.passed])


@dataclass
class _Request:
    device: Any
    variants: Variants
    given: tuple[str, ...]  # the names of the positional arguments
    grid: Any
    uses: Any
    examples: Meta = field(default_factory=dict)  # by the name of a placeholder's parameter
    streams: Streams = field(default_factory=Streams)  # the tensors' libraries', at the call


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Launcher:
    """A function with its constants. Positional arguments fill the parameters that are left."""

    def __init__(self, function: Function, /, **constants: Any) -> None:
        self.source = source = function.source
        self.constants, self._variants = constants, function.variants
        tuned = {name for each in source.tuners for c in each.configs for name in c.all_kwargs()}
        for name in sorted(tuned & constants.keys()):
            raise ArgumentError(f"{source.name}: its autotuner sets {name}, so leave that out")
        taken = source.supplied | constants.keys()
        self._names = tuple(name for name in source.parameters if name not in taken)
        self._base = source.defaults | constants
        keys = {name for tuner in source.tuners for name in tuner.keys}
        self._modes = bytes(
            mode_of(source.parameters[name]) | Mode.BY_VALUE * (name in keys)
            for name in self._names
        )
        self._has_globals = False  # known once it has been compiled
        self._plannable = source.layers == source.tuners  # a heuristic may depend on anything
        self._plans: _PerDevice[dict[Hashable, _Plan]] = _PerDevice(lambda device: {})
        # The latest device's, in one tuple because another thread may have a device of its own.
        self._latest: tuple[Any, ...] = None, None, None, None

    def prepare_on(
        self,
        device: Engine,
        args: tuple[Any, ...],
        grid: Any,
        block: Any,
        shared: Any,
        uses: Any,
    ) -> Op | None:
        """None if the launch has to wait for the compiler or an autotuner."""
        latest, adopt, simplify, plans = self._latest
        if latest is not device:
            variants, plans = self._variants[device], self._plans[device]
            adopt, simplify = variants.adopt, variants.simplify
            self._latest = device, adopt, simplify, plans
        try:
            key, values = specialisation(args, self._modes, adopt, simplify)
            plan: _Plan = plans[key]
        except (KeyError, TypeError, ArgumentError):
            return self._prepare_unplanned(device, args, grid, block, shared, uses)
        if self._has_globals:
            self.source.check_globals()
        if callable(grid):
            meta = plan.meta.copy()
            meta.update(zip(self._names, args))  # noqa: B905, as `strict=` is slow
            grid = grid(meta)
        return plan.prepare(plan.pick(values + plan.fixed), grid, block, shared, uses)

    def _prepare_unplanned(
        self,
        device: Engine,
        args: tuple[Any, ...],
        grid: Any,
        block: Any,
        shared: Any,
        uses: Any,
    ) -> Op | None:
        meta = self._name(args)
        variants = self._variants[device]
        try:
            variant = self._find(variants, meta)
        except ArgumentError:
            return None  # `resolve` names the parameter
        if variant is None:
            return None
        if self._plannable:
            key, _ = specialisation(args, self._modes, variants.adopt, variants.simplify)
            self._plans[device][key] = _Plan(variant, meta, self._names[: len(args)])
            self._has_globals = bool(self.source.jit.used_global_vals)
        return self._prepare(variant, meta, grid, block, shared, uses)

    async def compile_and_prepare(
        self, stream: Any, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any
    ) -> Op:
        unwrap(stream).check_open()
        device, used = stream.device, as_listed(uses)
        at_the_call = _current_streams(device, (*args, *(used or ())))
        variant, meta = await self.resolve(device, args, grid, used, None)
        # The launch follows the streams that are current now, and another task may have set those.
        if _current_streams(device, (*args, *(used or ()))).shown != at_the_call.shown:
            await unwrap(device).part(ForeignStreams).wait_on_host(at_the_call)
        return self._prepare(variant, meta, grid, block, shared, used)

    async def resolve(
        self,
        device: Any,
        args: tuple[Any, ...],
        grid: Any,
        uses: Any,
        examples: Mapping[str, Any] | None,
    ) -> tuple[Variant, Meta]:
        """Compiles and tunes as needed. Placeholders stay in the `Meta` that it returns."""
        variants, meta = self._variants[unwrap(device).engine], self._name(args)
        request = _Request(device, variants, self._names[: len(args)], grid, uses)
        for name, value in meta.items():
            if isinstance(value, Placeholder):
                value = request.examples[name] = self._example(name, value, examples or {})
            try:
                variants.adopt(value)
            except ArgumentError as error:
                raise ArgumentError(f"{self.source.name}, parameter {name}: {error}") from None
        request.streams = _current_streams(
            device, (*args, *(uses or ()), *request.examples.values())
        )
        return await self._descend(request, meta, 0)

    def _example(self, name: str, placeholder: Placeholder, examples: Mapping[str, Any]) -> Any:
        label, parameter = f"{self.source.name}, parameter {name}", self.source.parameters.get(name)
        if parameter is None or parameter.is_constexpr:
            raise ArgumentError(f"{label}: it is compiled in, so it cannot be a placeholder")
        if (example := examples.get(placeholder.name)) is None:
            raise ArgumentError(
                f"{label}: Triton needs a placeholder's type, so pass it to `await kernel.bind` "
                f"with examples={{{placeholder.name!r}: ...}}"
            )
        return example

    def _name(self, args: tuple[Any, ...]) -> Meta:
        names = self._names
        if len(args) > len(names):
            raise ArgumentError(
                f"{self.source.name} takes {len(names)} arguments ({', '.join(names)}), "
                f"but got {len(args)}"
            )
        for name in names[len(args) :]:
            if name not in self._base:
                raise self.source.missing(name)
        return self._base | dict(zip(names, args, strict=False))

    def _find(self, variants: Variants, meta: Meta) -> Variant | None:
        """Adds to `meta` what each layer sets, like `_descend`, but gives up where that waits."""
        for layer in self.source.layers:
            if not is_tuner(layer):
                _apply_heuristics(layer, meta)
            elif config := variants.configs.values.get(self._tuning_key(variants, layer, meta)):
                meta.update(config.all_kwargs())
            else:
                return None
        return variants.find(meta)

    async def _descend(self, request: _Request, meta: Meta, depth: int) -> tuple[Variant, Meta]:
        variants, examples = request.variants, request.examples
        for below, layer in enumerate(self.source.layers[depth:], depth + 1):
            if is_tuner(layer):
                key = self._tuning_key(variants, layer, meta | examples)
                tune = partial(self._tune, request, layer, meta, below)
                meta |= (await variants.configs.get(request.device, key, tune)).all_kwargs()
            else:
                _apply_heuristics(layer, meta)
        general = {
            name: generalise(each, variants.simplify(each)) for name, each in examples.items()
        }
        return await variants.get(request.device, meta | general), meta

    def _tuning_key(self, variants: Variants, tuner: Any, meta: Meta) -> Hashable:
        """The values that the tuner names, and the dtype of each pointer."""
        key: list[Any] = [id(tuner)]
        for name in self.source.parameters:
            simple = variants.simplify(meta.get(name))
            if type(simple) is Pointer:
                key.append(simple.dtype)
            elif name in tuner.keys:
                if not hashable(simple):
                    problem = f"an autotuner's key must be hashable, not {describe(simple)}"
                    raise ArgumentError(f"{self.source.name}, parameter {name}: {problem}")
                key.append(simple)
            else:
                key.append(None)
        return tuple(key)

    async def _tune(self, request: _Request, tuner: Any, meta: Meta, depth: int) -> Any:
        configs, sample = tuner.configs, _as_tensors(meta | request.examples)
        if len(configs) > 1:
            positional = {name: sample[name] for name in request.given}
            named = {
                name: value
                for name, value in sample.items()
                if name not in positional and (name in self.constants or name not in self._base)
            }
            configs = tuning.prune(tuner, positional, named)

        async def make(config: Any) -> tuning.Candidate:
            variant, whole = await self._descend(request, meta | config.all_kwargs(), depth)
            return variant, whole | request.examples

        candidates = await tuning.compile_all(request.device, configs, make)
        if len(candidates) > 1:
            await unwrap(request.device).part(ForeignStreams).wait_on_host(request.streams)
        trials = tuning.Trials(request.device, tuner, request.grid, request.uses)
        tuner.best_config = await trials.fastest(candidates)
        return tuner.best_config

    def _prepare(
        self, variant: Variant, meta: Meta, grid: Any, block: Any, shared: Any, uses: Any
    ) -> Op:
        self.source.check_globals()
        grid = grid(meta) if callable(grid) else grid
        return unwrap(variant.kernel).prepare(variant.arguments(meta), grid, block, shared, uses)


def _current_streams(device: Any, values: Iterable[Any]) -> Streams:
    foreign: ForeignStreams = unwrap(device).part(ForeignStreams)
    spans = []
    for value in values:
        with suppress(ArgumentError):  # `resolve` names the parameter
            spans.append(unwrap(device).engine.adopt(value))
    return foreign.current(filter(None, spans))


def _as_tensors(meta: Meta) -> Meta:
    """For the user's functions, which may ask a strided tensor for its strides."""
    return {name: unwrap(each) if type(each) is Strided else each for name, each in meta.items()}


def _apply_heuristics(layer: Any, meta: Meta) -> None:
    shown = _as_tensors(meta)
    for name, heuristic in layer.values.items():
        meta[name] = shown[name] = heuristic(shown)
