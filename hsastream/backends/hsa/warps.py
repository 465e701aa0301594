"""Finds out how many lanes a source takes a warp to have, by asking the compiler.

On a wave of 64, a warp is the caller's half unless the source asks for more. `warpSize` must agree
with the source's masks and ballots, or it would count its lanes one way and shuffle them another.
`warps.h` has the meaning of each value of `HS_WARP`, and refuses a source that does not fit it.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hsastream.backends.hsa.branches import syncs_in_two_arms, without_comments
from hsastream.compiler.base import Image
from hsastream.errors import CompileError

_Compile = Callable[[Sequence[str]], Image]

_MISFIT = "the size of a warp is unclear"
_ASKS_THE_SIZE = re.compile(r"\b(warpSize|__activemask|__lane_id)\b")
_KNOWS_THE_WAVE = re.compile(
    r"__AMDGCN_WAVEFRONT_SIZE|\b__(ballot64|lanemask_\w\w)\b"
    r"|__builtin_amdgcn_(wavefrontsize|mbcnt|ballot|read|ds_|mov_dpp|update_dpp|mfma)"
    r"|(?i:(warp|wave(front)?|\bwf)_?(size|width|lanes)?)[ \t=({]+64[uU]?\b"
)
_MASKLESS = re.compile(r"\b__(shfl(_up|_down|_xor)?|ballot|ballot64|any|all)\b")
_BALLOT = re.compile(r"\b__ballot\b")
_NARROW_BALLOT = re.compile(r"(?m)^(.*?): error: .*a ballot is kept in 32 bits")
_WIDE_BALLOT = "a ballot is kept in 64 bits"
_SIZED = ("WAVE", "HALF", "WAVE_FIRMLY")


def compile_fitted(compile_with: _Compile, source: str, options: Sequence[str]) -> Image:
    """Compiles again if the source's own headers, which only the compiler can list, matter."""
    text = "\n".join([*options, without_comments(source)])
    image = _fit(compile_with, text, options)
    whole = text
    for path in image.includes:
        with contextlib.suppress(OSError):
            if (header := Path(path).read_text("latin-1")) not in source:
                whole += "\n" + without_comments(header)
    if whole != text and _clues(whole) != _clues(text):
        return _fit(compile_with, whole, options)
    return image


def _clues(text: str) -> tuple[bool, int, bool]:
    """Whether it is written for waves, how many ballots it has, and whether it needs the check."""
    return bool(_KNOWS_THE_WAVE.search(text)), len(_BALLOT.findall(text)), syncs_in_two_arms(text)


def _fit(compile_with: _Compile, text: str, options: Sequence[str]) -> Image:
    knows_the_wave, ballots, two_arms = _clues(text)
    if two_arms and not any("HS_CHECK_WARPS" in option for option in options):
        options = [*options, "-DHS_CHECK_WARPS=1"]
    log = _probe_ballots(compile_with, options) if ballots and not knows_the_wave else ""
    narrow = _NARROW_BALLOT.search(log)
    halves = () if knows_the_wave or _WIDE_BALLOT in log else ("UNSIZED_HALF",)
    if narrow:
        meanings = ["HALF"]
    elif _ASKS_THE_SIZE.search(text):
        meanings = [*_SIZED, *halves, "UNSIZED_WAVE"]
    else:
        meanings = [*halves, "UNSIZED_WAVE", *_SIZED]
    # HALF would narrow the functions with no mask, which such a source means for the wave.
    if knows_the_wave and _MASKLESS.search(text):
        meanings.remove("HALF")
    misfits = []
    for meaning in meanings:
        try:
            return compile_with([*options, f"-DHS_WARP=HS_WARP_{meaning}"])
        except CompileError as error:
            if _MISFIT not in str(error):
                raise
            misfits.append(str(error))
    if narrow:
        raise CompileError(f"{narrow[1]}: error: this ballot is cut to 32 bits\n{misfits[0]}")
    # The optimiser's refusals have no line, so one of the parser's is more use.
    raise CompileError(next((log for log in misfits if "unavailable" in log), misfits[0]))


def _probe_ballots(compile_with: _Compile, options: Sequence[str]) -> str:
    """The errors that say how many bits of each `__ballot` the source keeps, if waves have 64."""
    try:
        compile_with([*options, "-DHS_WARP=HS_WARP_HALF", "-DHS_PROBE_BALLOTS", "-ferror-limit=0"])
    except CompileError as error:
        return str(error)
    return ""
