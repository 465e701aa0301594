"""A Triton function beneath its decorators, and its compilation. Only this file imports Triton."""

import importlib
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hsastream.args.refusals import describe
from hsastream.errors import ArgumentError, CompileError, LoadError
from hsastream.triton_support.arguments import Pointer, mode_of
from hsastream.triton_support.compiled import triton_effects

Target = tuple[str, int | str, int]

_importing = threading.Lock()  # Triton's modules import one another in circles


@dataclass(frozen=True)
class Compiled:
    binary: Any  # what `triton.compile` returns
    passed: tuple[str, ...]  # the parameters that are left once constants have been folded
    indirect: bool  # it may write to memory that is none of its arguments


def target_of(backend: str, arch: str, warp_size: int) -> Target:
    if arch.startswith("gfx"):
        return "hip", arch.partition(":")[0], warp_size
    if found := re.match(r"sm_(\d+)", arch):
        return backend, int(found[1]), warp_size
    raise LoadError(f"Triton compiles for AMD and NVIDIA GPUs, not for the {backend} device")


def _is(value: object, kind: str) -> bool:
    """As `isinstance` for one of Triton's classes, with no import."""
    bases = type(value).__mro__
    return any(each.__name__ == kind and each.__module__.startswith("triton.") for each in bases)


def hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_tuner(layer: object) -> bool:
    return hasattr(layer, "configs")


def rules_out_config(error: Exception) -> bool:
    """Whether an autotuner should pass over the config that gave this error."""
    kinds = ("CompileTimeAssertionFailure", "OutOfResources", "PTXASError")
    return isinstance(error, LoadError) or any(_is(error.__cause__, kind) for kind in kinds)


class Source:
    """`layers` are its autotuners and heuristics, outermost first. They set what is `supplied`."""

    def __init__(self, function: Any) -> None:
        self.layers: list[Any] = []
        while _is(function, "Autotuner") or _is(function, "Heuristics"):
            self.layers.append(function)
            function = function.fn
        if not _is(function, "JITFunction") or function.is_gluon():
            raise ArgumentError(f"expected a @triton.jit function, but got {describe(function)}")
        self.jit, self.name = function, str(function.__name__)
        self.parameters = {each.name: each for each in function.params}
        self.defaults = {each.name: each.default for each in function.params if each.has_default}
        self.modes = bytes(map(mode_of, function.params))
        self.tuners = list(filter(is_tuner, self.layers))
        configs = [config for tuner in self.tuners for config in tuner.configs]
        self.supplied = {name for config in configs for name in config.all_kwargs()}
        self.supplied.update(*(layer.values for layer in self.layers if not is_tuner(layer)))
        hooks = [*function.pre_run_hooks, *(config.pre_hook for config in configs)]
        hooks += [each.user_defined_pre_hook or each.user_defined_post_hook for each in self.tuners]
        if any(hooks):
            raise ArgumentError(
                f"{self.name} has a pre_hook or a post_hook, which would not run in a stream's "
                "order: queue what it does yourself, as with `await stream.fill`"
            )
        if any(each.kind == each.VAR_POSITIONAL for each in function.signature.parameters.values()):
            raise ArgumentError(f"{self.name} takes *args: give each parameter a name")

    def missing(self, name: str) -> ArgumentError:
        return ArgumentError(f"{self.name}, parameter {name}: it was given no value")

    def check(self, name: str, value: Any, simple: Any) -> None:
        """`simple` is what the compiler would be given for the value."""
        problem = None
        if self.parameters[name].is_constexpr:
            if isinstance(simple, Pointer) or not hashable(simple):
                problem = f"a tl.constexpr takes a hashable constant, not {describe(value)}"
        elif isinstance(simple, Pointer):
            if not simple.supported:
                problem = f"Triton has no pointer to {simple.dtype}"
        elif isinstance(simple, tuple):
            problem = "it is a tuple: pass its members one by one"
        elif isinstance(simple, int) and not -(2**63) <= simple < 2**64:
            problem = f"{describe(value)} does not fit in 64 bits"
        elif not isinstance(simple, int | float | str | None) and not (
            _is(simple, "constexpr") or _is(simple, "JITCallable")
        ):
            problem = f"expected a buffer, a tensor, a number or None, but got {describe(value)}"
        if problem:
            raise ArgumentError(f"{self.name}, parameter {name}: {problem}")

    def check_globals(self) -> None:
        """The code has their values built in."""
        for (name, _), (value, scope) in self.jit.used_global_vals.items():
            if (now := scope.get(name)) is not value and now != value:
                raise CompileError(
                    f"the global {name} has changed from {value} to {now} since {self.name} was "
                    "compiled: make it a tl.constexpr parameter"
                )

    def compile(
        self, target: Target, values: tuple[Any, ...], given: Mapping[str, Any]
    ) -> Compiled:
        """Blocking. There is a value for each parameter, and `given` has the compiler's options."""
        with _importing:
            triton = importlib.import_module("triton")
            jit = importlib.import_module("triton.runtime.jit")
            gpu = triton.backends.compiler.GPUTarget(*target)
            backend = triton.compiler.make_backend(gpu)
        debug = given.get("debug", self.jit.debug) or triton.knobs.runtime.debug
        try:
            options = vars(backend.parse_options({**given, "debug": debug}))
            bind = jit.create_function_from_signature(self.jit.signature, self.jit.params, backend)
            named = dict(zip(self.parameters, values, strict=True))
            types, constants, hints = {}, {}, {}
            for index, (name, (kind, hint)) in enumerate(zip(named, bind(**named)[1], strict=True)):
                types[name] = kind
                if kind == "constexpr":
                    constants[index,] = values[index]
                elif isinstance(hint, str):
                    hints[index,] = backend.parse_attr(hint)
            if unknown := sorted(given.keys() - options.keys()):
                raise ArgumentError(f"{self.name} has no parameter or option named {unknown[0]}")
            source = triton.compiler.ASTSource(self.jit, types, constants, hints)
            binary = triton.compile(source, target=gpu, options=options)
        except ArgumentError:
            raise
        except Exception as error:
            raise CompileError(f"Triton could not compile {self.name}: {error}") from error
        effects = triton_effects(binary)
        passed = tuple(name for name, kind in types.items() if kind != "constexpr")
        return Compiled(binary, passed, effects is None or effects.indirect)
