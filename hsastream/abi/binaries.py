"""A binary as `bytes`, whatever holds it."""

import io

_COPIED_AT_ONCE = 1 << 20


def as_bytes(data: bytes | bytearray | memoryview) -> bytes:
    """Copies only if it must, and then in steps, since a copy keeps the GIL."""
    view = memoryview(data)
    if not view.c_contiguous or view.nbytes <= _COPIED_AT_ONCE:
        return bytes(data)
    if isinstance(view.obj, bytes) and view.nbytes == len(view.obj):
        return view.obj
    view, copy = view.cast("B"), io.BytesIO()
    for start in range(0, len(view), _COPIED_AT_ONCE):
        copy.write(view[start : start + _COPIED_AT_ONCE])
    return copy.getvalue()
