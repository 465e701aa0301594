"""What a pointer's type asks of a buffer, whether it is a parameter or a field of a struct."""

from hsastream.args.records import check_items
from hsastream.args.refusals import Mismatch
from hsastream.compiler.ctype import CType, itemsize
from hsastream.native._launch import Span

_MOST_ALIGNMENT = 16


def _alignment(ctype: CType) -> int:
    if ctype.dtype is None:
        return 1
    lanes = 1 if ctype.lanes == 3 else ctype.lanes
    return min(itemsize(ctype.dtype) * lanes, _MOST_ALIGNMENT)


def address_multiple(ctype: CType | None) -> int:
    return max(min(ctype.divisor, _MOST_ALIGNMENT), _alignment(ctype)) if ctype else 1


def check_memory(ctype: CType | None, span: Span, *, writes: bool) -> None:
    """Raises `Mismatch`."""
    if writes and span.read_only:
        raise Mismatch("the buffer is read-only, but the pointer is not known to be const")
    if ctype is None or ctype.void:
        return
    if span.address % min(ctype.divisor, _MOST_ALIGNMENT):
        raise Mismatch(f"it was compiled for addresses that are multiples of {ctype.divisor}")
    check_items(ctype, span.dtype)
    if span.address % (alignment := _alignment(ctype)):
        raise Mismatch(f"expected a slice that starts at a multiple of {alignment} bytes")


def may_hold_addresses(ctype: CType | None) -> bool:
    """Of a pointer, what it points to. A struct may, unless its other fields leave no room."""
    if ctype is None or ctype.dtype is not None:
        return ctype is None or ctype.dtype in ("int64", "uint64")
    plain = sum(field.size for field in ctype.fields if field.size < 8 or field.kind == "f")
    return ctype.size is None or ctype.size - plain >= 8
