"""Tells, without a launch and alike in every process, whether two cases do the same work."""

from collections.abc import Iterator
from typing import NamedTuple

from hsastream.abi.packet import PACKET_BYTES
from hsastream.bench.cases import Case
from hsastream.bench.sampling import kernel_of, launches_of, name_of, steps_of
from hsastream.engine.ops import Kind
from hsastream.native._launch import Op, unwrap
from hsastream.stable import code_text, numbers_text
from hsastream.store import key_of

_WIDEST_LOAD = 16  # bytes, to which a kernel may need its pointers aligned


def _values(op: Op) -> Iterator[int]:
    """The words that it is given by value, less the addresses of its buffers."""
    block = op.image[PACKET_BYTES:]  # of a fill, the pattern
    parts = [block]
    if op.kind == Kind.KERNEL:
        entry = op.signature.entry
        args = entry.info.explicit_args[len(entry.supplied) :]
        parts = [block[arg.offset :][: arg.size] for arg in args if arg.value_kind == "by_value"]
    spans = [span for span, _ in op.accesses if span.address]
    for part in parts:
        for start in range(0, len(part), 8):
            word = int.from_bytes(part[start : start + 8], "little")
            if not any(0 <= word - span.address <= span.nbytes for span in spans):
                yield word


def _problem(op: Op) -> str:
    memory = [(span.shape, span.address % _WIDEST_LOAD) for span, _ in op.accesses]
    return key_of(memory, list(_values(op)), op.grid, op.block, op.shared)


class Build(NamedTuple):
    """What a case was made from. All is empty if it could not be built."""

    sources: str = ""  # the same for cases that differ only in options, templates or arguments
    code: str = ""  # with the compiler, the options, the headers and the dtypes
    problem: str = ""  # the shapes and alignments, the other arguments, and the geometry

    @classmethod
    def of(cls, case: Case | None) -> "Build":
        if case is None:
            return cls()
        launches, steps = launches_of(case.target), steps_of(case.target)
        kernels = filter(None, map(kernel_of, launches))
        catalogues = [unwrap(kernel.module).catalogue for kernel in kernels]
        ops = [unwrap(launch).op for launch in launches]
        calls = [op.call.function for op in ops if op.kind == Kind.CALL]
        return cls(
            key_of(*(each.source or each.fingerprint for each in catalogues)),
            key_of(
                *map(name_of, launches),
                *(each.fingerprint for each in catalogues),
                *map(code_text, calls),
                *(span.dtype for op in steps for span, _ in op.accesses),
            ),
            key_of(*map(_problem, steps), *map(numbers_text, calls)),
        )
