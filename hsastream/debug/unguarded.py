"""Tells the user of each argument whose overruns checking mode would miss."""

from collections.abc import Iterator

from hsastream import log
from hsastream.engine.history import WRITES
from hsastream.engine.resources import Code
from hsastream.native._launch import Op, Span

NOT_OURS = "its memory is not a buffer that this device allocated, so it has no guard bytes"
SHARED = "it is a slice, and something else may write the rest of its buffer"
UNDER_A_TOOL = "it is a slice, and the vendor's tool sees only where its buffer ends"


def labelled(op: Op) -> Iterator[tuple[Span, bool, str]]:
    """What a launch was given, with whether it may write that, and a name for a report."""
    pointers = list(op.signature.pointers(op))
    for span, kind in op.accesses:
        writes = bool(kind & WRITES)
        if known := [each for each in pointers if each[0] == span.address and each[2] == writes]:
            pointers.remove(known[0])
            yield span, writes, known[0][1]
        elif span.tensor is None and isinstance(span.allocation.owner, Code):
            yield span, writes, ""
        else:
            yield span, writes, "a buffer in uses="


class Unguarded:
    """Warns once for each parameter of each kernel."""

    def __init__(self) -> None:
        self._told: set[tuple[str, str]] = set()

    def tell(self, op: Op, label: str, reason: str) -> None:
        if (key := (op.signature.name, label)) not in self._told:
            self._told.add(key)
            log.logger().warning(
                "unguarded argument",
                kernel=key[0],
                argument=label,
                reason=f"{reason}; checking on cpu would find an overrun",
            )
