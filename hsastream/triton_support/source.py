"""A Triton function beneath its decorators, and its compilation."""

import importlib
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from hsastream.args.refusals import describe
from hsastream.errors import ArgumentError, CompileError, LoadError
from hsastream.triton_support.arguments import CONSTANTS, Pointer, is_a, members, mode_of
from hsastream.triton_support.compiled import Compiled, follow, walk

Target = tuple[str, int | str, int]

importing = threading.Lock()  # Triton's modules import one another in circles


def target_of(backend: str, arch: str, warp_size: int) -> Target:
    if arch.startswith("gfx"):
        return "hip", arch.partition(":")[0], warp_size
    if found := re.match(r"sm_(\d+)", arch):
        return backend, int(found[1]), warp_size
    raise LoadError(f"Triton compiles for AMD and NVIDIA GPUs, not for the {backend} device")


def hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_constant(value: object) -> bool:
    memory = any(
        isinstance(each, Pointer) or hasattr(each, "__dlpack__") for each in members(value)
    )
    return not memory and hashable(CONSTANTS.exactly(value))


def is_tuner(layer: object) -> bool:
    return hasattr(layer, "configs")


def rules_out_config(error: Exception) -> bool:
    """Whether an autotuner should pass over the config that gave this error."""
    kinds = ("CompileTimeAssertionFailure", "OutOfResources", "PTXASError")
    return isinstance(error, LoadError) or any(is_a(error.__cause__, kind) for kind in kinds)


class Source:
    """`layers` are its autotuners and heuristics, outermost first. They set what is `supplied`."""

    def __init__(self, function: Any) -> None:
        self.layers: list[Any] = []
        while is_a(function, "Autotuner") or is_a(function, "Heuristics"):
            self.layers.append(function)
            function = function.fn
        if not is_a(function, "JITFunction") or function.is_gluon():
            raise ArgumentError(f"expected a @triton.jit function, but got {describe(function)}")
        # Triton 3.6 imports PyTorch when it first specialises. If a compiler's thread did that, the
        # others would find the module half made.
        sys.modules["triton.runtime.jit"].mangle_type(0)
        self.jit, self.name = function, str(function.__name__)
        self.parameters = {each.name: each for each in function.params}
        self.defaults = {each.name: each.default for each in function.params if each.has_default}
        self.modes = bytes(map(mode_of, function.params))
        self.tuners = list(filter(is_tuner, self.layers))
        configs = [config for tuner in self.tuners for config in tuner.configs]
        self._tuned = {name for config in configs for name in config.all_kwargs()}
        self.supplied = self._tuned.union(*(e.values for e in self.layers if not is_tuner(e)))
        self.hooked = any(config.pre_hook for config in configs)
        if function.pre_run_hooks:
            raise ArgumentError(f"{self.name} has a hook from add_pre_run_hook: call that yourself")
        if any(each.kind == each.VAR_POSITIONAL for each in function.signature.parameters.values()):
            raise ArgumentError(f"{self.name} takes *args: give each parameter a name")

    def missing(self, name: str) -> ArgumentError:
        return ArgumentError(f"{self.name}, parameter {name}: it was given no value")

    def check_not_tuned(self, names: Iterable[str]) -> None:
        for name in sorted(self._tuned.intersection(names)):
            raise ArgumentError(f"{self.name}: its autotuner sets {name}, so leave that out")

    def check(self, name: str, value: Any, simple: Any) -> None:
        """`simple` is what the compiler would be given for the value."""
        problems: Iterable[str | None] = ()
        if (parameter := self.parameters.get(name)) is None and not is_constant(simple):
            raise self._unknown(name)
        if parameter is not None and not parameter.is_constexpr:
            problems = map(_problem, members(value), members(simple))
        elif not is_constant(simple):
            problems = [f"a tl.constexpr takes a hashable constant, not {describe(value)}"]
        for problem in filter(None, problems):
            raise ArgumentError(f"{self.name}, parameter {name}: {problem}")

    def _unknown(self, name: str) -> ArgumentError:
        return ArgumentError(f"{self.name} has no parameter or option named {name}")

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
        with importing:
            triton = importlib.import_module("triton")
            jit = importlib.import_module("triton.runtime.jit")
            gpu = triton.backends.compiler.GPUTarget(*target)
            backend = triton.compiler.make_backend(gpu)
        debug = given.get("debug", self.jit.debug) or triton.knobs.runtime.debug
        try:
            options = vars(backend.parse_options({**given, "debug": debug}))
            judge = _judge(triton, backend)
            bind = jit.create_function_from_signature(self.jit.signature, self.jit.params, judge)
            named = dict(zip(self.parameters, values, strict=True))
            found = bind(**named)[1]
            types = {name: kind for name, (kind, _) in zip(named, found, strict=True)}
            constants, hints = {}, {}
            for path, kind in walk(tuple(types.values())):
                if kind == "constexpr":
                    constants[path] = follow(values, path)
                elif (hint := found[path[0]][1]) and isinstance(
                    hint := follow(hint, path[1:]), str
                ):
                    hints[path] = backend.parse_attr(hint)
            if unknown := sorted(given.keys() - options.keys()):
                raise self._unknown(unknown[0])
            source = triton.compiler.ASTSource(self.jit, types, constants, hints)
            binary = triton.compile(source, target=gpu, options=options)
        except ArgumentError:
            raise
        except Exception as error:
            raise CompileError(f"Triton could not compile {self.name}: {error}") from error
        return Compiled(binary)


def _problem(value: Any, simple: Any) -> str | None:
    if isinstance(simple, Pointer):
        return None if simple.supported else f"Triton has no pointer to {simple.dtype}"
    if isinstance(simple, int) and not -(2**63) <= simple < 2**64:
        return f"{describe(value)} does not fit in 64 bits"
    known = is_a(simple, "constexpr") or is_a(simple, "JITCallable")
    if known or isinstance(simple, int | float | str | None):
        return None
    return f"expected a buffer, a tensor, a number or None, but got {describe(value)}"


def _judge(triton: Any, backend: Any) -> Any:
    """The backend as it specialises a `Pointer`. AMD's own would import PyTorch to ask its size."""
    if backend.target.backend != "hip":
        return backend

    def specialise(pointer: Pointer, **options: Any) -> str:
        base = triton.backends.compiler.BaseBackend.get_tensor_specialization(pointer, **options)
        return str(base) + "S" * (pointer.small and triton.knobs.amd.use_buffer_ops)

    overrides = {"get_tensor_specialization": staticmethod(specialise)}
    return type("Judge", (type(backend),), overrides)(backend.target)
