"""Finds out how many lanes a source takes a warp to have, by asking the compiler.

On a wave of 64, a function with a 32-bit mask acts on the caller's half. `warpSize` must then be
32 too, or the source would count its lanes one way and shuffle them another. `prelude.h` has the
meaning of each value of `HS_WARP`, and refuses a source that does not fit it.
"""

import re
from collections.abc import Callable, Sequence

from hsastream.backends.base import Image
from hsastream.errors import CompileError

_MISFIT = "the size of a warp is unclear"
_ASKS_THE_SIZE = re.compile(r"\b(warpSize|__activemask|__lane_id)\b")
_SIZED = ("HS_WARP_WAVE", "HS_WARP_HALF", "HS_WARP_WAVE_FIRMLY")
_UNSIZED = "HS_WARP_BY_MASK"


def compile_fitted(
    compile_with: Callable[[Sequence[str]], Image], source: str, options: Sequence[str]
) -> Image:
    """The guess from the source only decides which meaning is tried first."""
    first = () if _ASKS_THE_SIZE.search(source) else (_UNSIZED,)
    for meaning in (*first, *_SIZED):
        try:
            return compile_with([*options, f"-DHS_WARP={meaning}"])
        except CompileError as error:
            if _MISFIT not in str(error):
                raise
    return compile_with([*options, f"-DHS_WARP={_UNSIZED}"])
