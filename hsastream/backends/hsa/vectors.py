"""Makes the operators of hiprtc's vector types give way to those that a source defines.

CUDA's vectors have none, so CUDA source brings its own, and `float2 * float2` may well be a complex
product. Against HIP's it would be ambiguous, or would lose without a word. hiprtc has no switch for
this, so we give it an amended copy of its built-in header. Another release may word its header
otherwise, so `PROOF` must compile before a source with operators does.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from hsastream.abi.elf import Elf, reading
from hsastream.compiler.includes import Untraceable, reachable_headers

BUILT_IN_HEADER = "hiprtc_runtime.h"

PROOF = """
struct Own {};
#define PROVE(op) \\
    __device__ Own operator op(float2, float2); \\
    __device__ Own operator op(float2, float); \\
    __device__ Own operator op(float, float2); \\
    __device__ Own operator op##=(float2 &, float2); \\
    __device__ Own operator op##=(float2 &, float); \\
    __device__ void operator op##=(int2 &, const int2 &) = delete; \\
    __device__ void prove(float2 v, int2 w, char (*)[*#op]) { \\
        Own theirs[] = {v op v, v op 1, 1 op v, v op##= v, v op##= 1}; \\
        w op##= 1; \\
    }
PROVE(+) PROVE(-) PROVE(*) PROVE(/)
"""

_DEVICE = r"__attribute__\(\(device\)\)"
_OPERATOR = r"operator[-+*/]=?\(\s*"
_AMENDMENTS = {
    # A template loses to a plain function that fits as well.
    rf"(?<=[;}}])(\s*)((?:friend )?{_DEVICE}\s+(?:inline |constexpr )*HIP_vector_type&? {_OPERATOR}"
    r"(?:const )?HIP_vector_type)": r"\1template <class = void> \2",
    # A scalar is taken as an element, or an int would fit these better than the source's.
    r"typename U([>,](?:(?!operator|template)[^;]){0,200}HIP_vector_type(?:&|<T, n>) "
    rf"{_OPERATOR}(?:const HIP_vector_type<T, n>& x, )?)U ": r"typename U = T\1decltype(U()) ",
    # HIP's operators go on calling each other, and not the source's.
    r"return \*this ([-+*/]=) ((?:HIP|make)_vector_type.*);": r"return this->operator\1(\2);",
}


@cache
def amended_header(hiprtc: Path) -> bytes | None:
    """*Blocking.* None if the library does not keep its header in the usual section."""
    with reading():
        sections = Elf(hiprtc.read_bytes()).named(".hipRTC_header")
    if not sections:
        return None
    text = bytes(sections[0][:-4]).rstrip(b"\0").decode("latin-1")  # its size follows it
    # The operators lie between the class and the names of its instances, such as uchar1.
    found = re.search(r"(?s)struct HIP_vector_type :.*?\buchar1\b", text)
    if found is None:
        return None
    vectors = found[0]
    for pattern, replacement in _AMENDMENTS.items():
        vectors = re.sub(pattern, replacement, vectors)
    return (text[: found.start()] + vectors + text[found.end() :]).encode("latin-1")


def may_define_operators(source: str, options: Sequence[str]) -> bool:
    """*Blocking.* True when in doubt."""
    try:
        texts = [source.encode(), *reachable_headers(source, options).values()]
    except Untraceable:
        return True
    return any(re.search(rb"\boperator\b(?![(\[])", text) for text in texts)
