"""Tracebacks that read the same, but hold none of the program's variables.

Clearing the real frames would not do. That closes a suspended coroutine, and a cleared frame still
holds its caller and its function's closure.
"""

from collections.abc import Iterator
from functools import lru_cache
from traceback import walk_tb
from types import FrameType, FunctionType, TracebackType


def _nothing() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _stand_in(file: str, name: str, line: int) -> FrameType:
    """That of a generator which never ran has no caller."""
    code = _nothing.__code__.replace(co_filename=file, co_name=name, co_firstlineno=line)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame


def _copy(traceback: TracebackType | None) -> TracebackType | None:
    copy = None
    for frame, line in reversed(list(walk_tb(traceback))):
        code, line = frame.f_code, max(line or 0, 0)
        copy = TracebackType(copy, _stand_in(code.co_filename, code.co_name, line), -1, line)
    return copy


def detach(error: BaseException) -> None:
    """Replaces its traceback, and those of its causes, its contexts and its group's members."""
    remaining: list[BaseException | None] = [error]
    seen = set()
    while remaining:
        if (each := remaining.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        each.with_traceback(_copy(each.__traceback__))
        remaining += (each.__cause__, each.__context__)
        if isinstance(each, BaseExceptionGroup):
            remaining += each.exceptions
