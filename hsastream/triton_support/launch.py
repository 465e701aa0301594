"""Takes a launch's arguments to an Op, by a plan if one of their kind has been launched before."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from hsastream.args.refusals import as_listed
from hsastream.errors import ArgumentError
from hsastream.graphs.placeholders import Placeholder
from hsastream.interop.foreign import ForeignStreams, Streams
from hsastream.interop.tensors import Strided
from hsastream.native._launch import Op, launch_on, specialisation, unwrap
from hsastream.triton_support.arguments import Meta, Mode, is_nested, mode_of
from hsastream.triton_support.function import Function, PerOwner, Request, as_tensors
from hsastream.triton_support.on_gpu import complete, gpu_of
from hsastream.triton_support.source import is_tuner
from hsastream.triton_support.unknowns import conceal, reveal
from hsastream.triton_support.variants import Variant, Variants

Args = tuple[Any, ...]

_SHOWN_OTHERWISE = frozenset((Strided, Placeholder))


class Launcher:
    """A function with its constants. Positional arguments fill the parameters that are left."""

    def __init__(self, function: Function, constants: Meta) -> None:
        self.function, self.source, self.constants = function, function.source, constants
        self.source.check_not_tuned(constants)
        taken = self.source.supplied | constants.keys()
        self._names = tuple(name for name in self.source.parameters if name not in taken)
        self._calls: dict[Hashable, Call] = {}

    def call(self, args: Args, named: Meta) -> tuple["Call", Args]:
        """With all the arguments in one tuple."""
        shape = (len(args), *named) if named else len(args)
        call = self._calls.get(shape) or self._calls.setdefault(shape, self._call(len(args), named))
        return call, (*args, *named.values()) if named else args

    def _call(self, count: int, named: Meta) -> "Call":
        source = self.source
        if count > len(self._names):
            raise ArgumentError(
                f"{source.name} takes {len(self._names)} arguments ({', '.join(self._names)}), "
                f"but got {count}"
            )
        for name in (*self._names[:count], *self.constants):
            if name in named:
                raise ArgumentError(f"{source.name}, parameter {name}: it was given two values")
        source.check_not_tuned(named)
        for name in self._names[count:]:
            if name not in named and name not in source.defaults:
                raise source.missing(name)
        positional = self._names[:count]
        base = source.defaults | self.constants
        return Call(self.function, base, positional, (*positional, *named), 0)

    def direct(self, grid: Any, /, *args: Any, **named: Any) -> Any:
        call, args = self.call(args, named)
        gpu = self.function.gpu or gpu_of(args, self.source.name)
        op = call.prepare(gpu, args, grid, None, 0, None)
        if not isinstance(op, Op):
            op = op.call.prepare_directly(op.args, grid)
            gpu = op.engine
        if gpu.launcher:
            launch_on(gpu.launcher, op, None)
        else:
            gpu.conclude(op.signature, op)
        return op.subject


class Unplanned(NamedTuple):
    """How far a launch has come, if it has to wait for the compiler or an autotuner."""

    call: "Call"
    args: Args


class _Plan:
    """All that a launch needs, once one with the same key has been worked out."""

    def __init__(self, variant: Variant, meta: Meta, names: tuple[str, ...]) -> None:
        self.variant, self.prepare = variant, variant.table.prepare
        self.meta = {name: value for name, value in meta.items() if name not in names}
        slots = variant.compiled.slots
        self.flat = variant.compiled.ctas == 1 and not any(s.path or s.lowering for s in slots)
        fixed = [slot.name for slot in slots if slot.name not in names]
        self.fixed = tuple(meta[name] for name in fixed)
        # It picks what the kernel takes from among the arguments, followed by `fixed`.
        places = {name: index for index, name in enumerate([*names, *fixed])}
        self.pick = _picker([places[slot.name] for slot in slots])


class _Detour(NamedTuple):
    """An autotuner's choice, after which more of the user's code has to run."""

    then: "Call"
    hook: Callable[[Meta], object] | None


def _picker(places: list[int]) -> Callable[[Args], Args]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Call:
    """Launches that give the same names, from the layer at `depth` to the next autotuner."""

    def __init__(
        self,
        function: Function,
        base: Meta,
        positional: tuple[str, ...],
        given: tuple[str, ...],
        depth: int,
    ) -> None:
        self._function, self._base, self._positional = function, base, positional
        self.source = source = function.source
        self._heuristics: list[tuple[str, Callable[[Meta], Any]]] = []
        while depth < len(source.layers) and not is_tuner(source.layers[depth]):
            self._heuristics += source.layers[depth].values.items()
            depth += 1
        self._depth = depth
        self._names = (*given, *(name for name, _ in self._heuristics))
        keys = {name for tuner in source.tuners for name in tuner.keys}
        self._modes = bytes(
            mode_of(source.parameters.get(name)) | Mode.BY_VALUE * (name in keys)
            for name in self._names
        )
        self._has_globals = False  # known once it has been compiled
        self._plans: PerOwner[tuple[Any, dict[Hashable, Any]]] = PerOwner(
            lambda owner: (function.variants[owner].reader.converters, {})
        )

    def _meta(self, args: Args, base: Meta | None = None) -> Meta:
        meta = (self._base if base is None else base).copy()
        meta.update(zip(self._names, args))  # noqa: B905, as `strict=` is slow
        return meta

    def _shown(self, args: Args) -> Meta:
        meta = self._meta(args)
        return meta if _SHOWN_OTHERWISE.isdisjoint(map(type, args)) else conceal(as_tensors(meta))

    def with_heuristics(self, args: Args) -> Args:
        shown, values = self._shown(args), list(args)
        for name, heuristic in self._heuristics:
            shown[name] = value = heuristic(shown)
            values.append(reveal(value))
        return tuple(values)

    def prepare(
        self, owner: Any, args: Args, grid: Any, block: Any, shared: Any, uses: Any
    ) -> Op | Unplanned:
        """`owner` is an Engine or a `Gpu`."""
        if self._heuristics and len(args) < len(self._names):
            args = self.with_heuristics(args)
        converters, plans = self._plans[owner]
        try:
            key, values = specialisation(args, self._modes, converters)
            plan = plans.get(key) or self._plan(owner, key, args)
        except (TypeError, ArgumentError):
            plan = None  # `resolve` names the parameter
        if plan is None:
            return Unplanned(self, args)
        if isinstance(plan, _Detour):
            if plan.hook:
                plan.hook(plan.then._shown(args))  # noqa: SLF001
            return plan.then.prepare(owner, args, grid, block, shared, uses)
        if not plan.flat:
            variants, meta = self._function.variants[owner], self._meta(args, plan.meta)
            return self._prepare(variants, plan.variant, meta, grid, block, shared, uses)
        if self._has_globals:
            self.source.check_globals()
        if callable(grid):
            grid = grid(self._meta(args, plan.meta))
        op: Op = plan.prepare(plan.pick(values + plan.fixed), grid, block, shared, uses)
        return op

    def _plan(self, owner: Any, key: Hashable, args: Args) -> _Plan | _Detour | None:
        function, meta, depth = self._function, self._meta(args), self._depth + 1
        variants, layers = function.variants[owner], self.source.layers
        plan: _Plan | _Detour | None = None
        if depth <= len(layers):
            config = function.choices.recall(function.tuning_key(variants, depth, meta))
            if config is None:
                return None
            meta |= config.all_kwargs()
            if config.pre_hook or depth < len(layers):
                base = self._base | config.all_kwargs()
                then = Call(function, base, self._positional, self._names, depth)
                plan = _Detour(then, config.pre_hook)
        if plan is None:
            variant = variants.find(meta)
            if variant is None or (variant.kernel is None and not variant.compiled.takes_memory):
                return None  # with no tensor, each direct call has to find the current GPU
            plan = _Plan(variant, meta, self._names)
            self._has_globals = bool(self.source.jit.used_global_vals)
        self._plans[owner][1][key] = plan
        return plan

    def _prepare(
        self, variants: Variants, variant: Variant, meta: Meta, grid: Any, *rest: Any
    ) -> Op:
        self.source.check_globals()
        arguments = variant.compiled.arguments(meta, variants.take)
        return variant.table.prepare(arguments, variant.compiled.groups(grid, meta), *rest)

    def prepare_directly(self, args: Args, grid: Any) -> Op:
        """It blocks while it compiles and tunes."""
        function = self._function
        latest, gpu = function.gpu, gpu_of(args, self.source.name)
        function.gpu = gpu
        if latest not in (None, gpu):
            op = self.prepare(gpu, args, grid, None, 0, None)
            return op if isinstance(op, Op) else op.call.prepare_directly(op.args, grid)
        request = Request(None, function.variants[gpu], self._positional, grid, None)
        variant, meta = complete(self._resolve(request, args, {}))
        uses = None if variant.compiled.takes_memory else (gpu.allocate(0),)  # for its stream
        return self._prepare(request.variants, variant, meta, grid, None, 0, uses)

    async def prepare_on(
        self, stream: Any, args: Args, grid: Any, block: Any, shared: Any, uses: Any, after: Any
    ) -> Op:
        """It waits while it compiles and tunes."""
        unwrap(stream).check_open()
        request = self.request(stream.device, grid, as_listed(uses))
        request.conditions = [unwrap(stream).last, *map(unwrap, after or ())]
        variant, meta = await self.resolve(request, args, {})
        # The launch follows the streams that are current now, and another task may have set those.
        if _current_streams(request, args).shown != request.streams.shown:
            await unwrap(request.device).part(ForeignStreams).wait_on_host(request.streams)
        return self._prepare(request.variants, variant, meta, grid, block, shared, request.uses)

    def request(self, device: Any, grid: Any, uses: Any) -> Request:
        variants = self._function.variants[unwrap(device).engine]
        return Request(device, variants, self._positional, grid, uses)

    async def resolve(
        self, request: Request, args: Args, examples: Mapping[str, Any]
    ) -> tuple[Variant, Meta]:
        request.streams = _current_streams(request, (*args, *examples.values()))
        return await self._resolve(request, args, examples)

    async def _resolve(
        self, request: Request, args: Args, examples: Mapping[str, Any]
    ) -> tuple[Variant, Meta]:
        meta = self._meta(args)
        for name, value in meta.items():
            if isinstance(value, Placeholder):
                value = request.examples[name] = self._example(name, value, examples)
            try:
                request.variants.reader.simplify(value)
            except ArgumentError as error:
                raise ArgumentError(f"{self.source.name}, parameter {name}: {error}") from None
        return await self._function.descend(request, meta, self._depth)

    def _example(self, name: str, placeholder: Placeholder, examples: Mapping[str, Any]) -> Any:
        label, parameter = f"{self.source.name}, parameter {name}", self.source.parameters.get(name)
        if parameter is None or parameter.is_constexpr:
            raise ArgumentError(f"{label}: it is compiled in, so it cannot be a placeholder")
        if (example := examples.get(placeholder.name)) is None:
            raise ArgumentError(
                f"{label}: Triton needs a placeholder's type, so pass it to `await kernel.bind` "
                f"with examples={{{placeholder.name!r}: ...}}"
            )
        if is_nested(example):
            raise ArgumentError(f"{label}: a placeholder cannot be a tuple or a descriptor")
        return example


def _current_streams(request: Request, values: Iterable[Any]) -> Streams:
    foreign: ForeignStreams = unwrap(request.device).part(ForeignStreams)
    return foreign.current(request.spans(values))
