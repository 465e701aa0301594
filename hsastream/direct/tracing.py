"""The direct call under `torch.compile`, where it becomes one operator that serves every kernel.

Dynamo traces `trace`. The operator takes the call's tensors and numbers in flat lists, with a
layout that says how to put them together again: a letter for each value, and tuples in brackets.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hsastream.args.geometry import Cover, Exactly
from hsastream.args.parameters import Blob, Parameter, Pointer
from hsastream.args.tensor_maps import TensorMap
from hsastream.compiler.unit import make_unit
from hsastream.direct.places import torch_place
from hsastream.direct.sources import by_token, key_of, source_of
from hsastream.errors import Error
from hsastream.interop.dynamo import constant, imported_torch, is_tracing
from hsastream.interop.gradients import bar_gradient, has_history, refuse

_SCHEMA = (
    "launch(Tensor[] reads, Tensor(a!)[] writes, SymInt[] integers, float[] reals, "
    "str layout, str source, str kernel) -> ()"
)
_UNTRACEABLE = (
    "a kernel of hs.jit joins a graph only if it writes a tensor, and takes nothing but PyTorch's "
    "tensors, Python's numbers, None and tuples of those"
)
_TENSOR, _READ, _WRITE, _INTEGER, _REAL, _UNKNOWN, _END = "trwif?)"
_CONSTANTS = {"N": None, "T": True, "F": False}
_TUPLES: dict[str, type[tuple[Any, ...]]] = {"(": tuple, "c": Cover, "e": Exactly}

_registering = threading.Lock()
_library: Any = None  # the operator lasts as long as this
_untraced: Any = None


def _call(source: str, kernel: str, args: Any, grid: Any, block: Any, shared: Any) -> None:
    function = by_token[source].function(kernel)
    if function.subject is function:
        function.call(args, grid, block, shared)
    else:
        function.subject(*args, grid=grid, block=block, shared=shared)


def _after_break(source: str, kernel: str, args: Any, *geometry: Any) -> None:
    """Dynamo has made each NumPy scalar an array of no dimensions."""
    values = (each[()] if isinstance(each, np.ndarray) and not each.ndim else each for each in args)
    _call(source, kernel, tuple(values), *geometry)


def _rebuild(letters: Iterator[str], values: dict[str, Iterator[Any]]) -> list[Any]:
    """The values up to the end of the tuple that `letters` is in."""
    found = []
    for letter in letters:
        if letter in values:
            found.append(next(values[letter]))
        elif letter == _END:
            break
        elif letter in _TUPLES:
            found.append(_TUPLES[letter](_rebuild(letters, values)))
        else:
            found.append(_CONSTANTS[letter])
    return found


def _operator(
    reads: list[Any],
    writes: list[Any],
    integers: list[int],
    reals: list[float],
    layout: str,
    source: str,
    kernel: str,
) -> None:
    lists: dict[str, list[Any]] = {_READ: reads, _WRITE: writes, _INTEGER: integers, _REAL: reals}
    values = {letter: iter(each) for letter, each in lists.items()}
    _call(source, kernel, *_rebuild(iter(layout), values))


def _written(tensor: Any, writer: str) -> None:
    """The backward is traced with the forward, so only an operator in it can raise in its turn."""
    bar_gradient(tensor, writer, imported_torch().ops.hsastream.no_gradient.default)


def _no_gradient(gradient: Any, writer: str) -> Any:
    """A compiled backward is given zeros for the outputs that the loss does not use."""
    return refuse(gradient, writer) if gradient.any() else gradient.clone()


def _define_gradient(torch: Any, library: Any) -> None:
    library.define("written(Tensor(a!) tensor, str writer) -> ()")
    library.impl("written", _written, "CompositeImplicitAutograd")
    library.define("no_gradient(Tensor gradient, str writer) -> Tensor")
    library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
    torch.library.register_fake("hsastream::no_gradient", lambda x, _: x.clone(), lib=library)


@constant
def _register() -> bool:
    global _library, _untraced
    torch = imported_torch()
    with _registering:
        if _library is None:
            library = torch.library.Library("hsastream", "FRAGMENT")
            library.define(_SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
            library.impl("launch", _operator, "CompositeExplicitAutograd")
            # As in eager code, only an `autograd.Function` gives it a gradient.
            library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake("hsastream::launch", lambda *_: None, lib=library)
            _define_gradient(torch, library)
            _library, _untraced = library, torch.compiler.disable(_after_break, reason=_UNTRACEABLE)
    return True


def _writes(parameter: Parameter) -> list[bool]:
    """For each value that it takes."""
    if isinstance(parameter, Blob) and parameter.layout is not None:
        return [row.writes for row in parameter.layout.rows()]
    return [not isinstance(parameter, Pointer) or parameter.writes]


@constant
def _accesses(source: str, kernel: str, index: int | None, *layouts: str) -> str:
    """A letter for each tensor in these arguments' layouts, which says whether it is written."""
    parameters: Sequence[Parameter] = ()
    # The call itself will raise it, where dynamo cannot turn it into an error of its own.
    with suppress(Error):
        _, table = by_token[source].function(kernel).table(torch_place(index))
        parameters = table.parameters
    found = ""
    for at, layout in enumerate(layouts):
        writes = iter(_writes(parameters[at]) if at < len(parameters) else ())
        for letter in layout.replace("(", "").replace(_END, ""):
            access = _WRITE if next(writes, True) else _READ
            found += access * (letter == _TENSOR)
    return found


def _flatten(value: Any, tensors: list[Any], integers: list[int], reals: list[float]) -> str:
    if value is None:
        return "N"
    if isinstance(value, imported_torch().Tensor):
        tensors.append(value)
        return _TENSOR
    if isinstance(value, bool):
        return "T" if value else "F"
    if isinstance(value, int):
        integers.append(value)
        return _INTEGER
    if isinstance(value, float):
        reals.append(value)
        return _REAL
    if isinstance(value, TensorMap):
        return _UNKNOWN
    if not isinstance(value, (tuple, list)) or (isinstance(value, Exactly) and value.offset):
        return _UNKNOWN
    layout = "c" if isinstance(value, Cover) else "e" if isinstance(value, Exactly) else "("
    for each in value:
        layout += _flatten(each, tensors, integers, reals)
    return layout + _END


def trace(source: str, kernel: str, args: Any, grid: Any, block: Any, shared: Any) -> None:
    _register()
    tensors: list[Any] = []
    integers: list[int] = []
    reals: list[float] = []
    layouts = [_flatten(each, tensors, integers, reals) for each in args]
    given = len(tensors)
    geometry = [_flatten(each, tensors, integers, reals) for each in (grid, block, shared)]
    layout, accesses = "".join(["(", *layouts, _END, *geometry]), ""
    if given and given == len(tensors) and _UNKNOWN not in layout:
        accesses = _accesses(source, kernel, tensors[0].device.index, *layouts)
    if _WRITE not in accesses:  # a graph would drop it, as of no effect
        _untraced(source, kernel, args, grid, block, shared)
        return
    for access in accesses:
        layout = layout.replace(_TENSOR, access, 1)
    reads = [tensors[at] for at in range(given) if accesses[at] == _READ]
    writes = [tensors[at] for at in range(given) if accesses[at] == _WRITE]
    torch = imported_torch()
    torch.ops.hsastream.launch.default(reads, writes, integers, reals, layout, source, kernel)
    for tensor in writes:  # the operator runs where autograd no longer sees its tensors
        if has_history(tensor):  # later stages see a copy of an input that is a leaf
            torch.ops.hsastream.written.default(tensor, kernel)


@constant
def token_of(source: Any, options: Any, instances: Any, language: Any) -> str:
    return source_of(make_unit(source, options, instances, language)).token


@constant
def _key_of(name: str, cooperative: Any, cluster: Any) -> str:
    return key_of(name, cooperative, cluster)


class TracedKernel:
    """Stands for a `JitKernel` that is looked up in traced code, which cannot make a real one."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name

    def __call__(self, *args: Any, grid: Any = None, block: Any = None, shared: Any = 0) -> None:
        if is_tracing():
            trace(self.source, self.name, args, grid, block, shared)
        else:  # it has outlived the trace
            _call(self.source, self.name, args, grid, block, shared)


class TracedModule:
    """Likewise for a `JitModule`."""

    def __init__(self, source: str) -> None:
        self.source = source

    def __getitem__(self, name: str) -> TracedKernel:
        return TracedKernel(self.source, name)

    def kernel(self, name: str, *, cooperative: Any = None, cluster: Any = None) -> TracedKernel:
        return TracedKernel(self.source, _key_of(name, cooperative, cluster))
