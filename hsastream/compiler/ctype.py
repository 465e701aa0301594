"""Parameter types, read from their spelling in C++, OpenCL C or Triton."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hsastream.compiler.demangle import split_outside_brackets

_SPELLINGS = {
    "bool": "bool, _Bool, i1, u1",
    "int8": "char, signed char, schar, int8_t, i8",
    "uint8": "unsigned char, uchar, uint8_t, u8, byte",
    "int16": "short, short int, signed short, int16_t, i16",
    "uint16": "unsigned short, unsigned short int, ushort, uint16_t, u16",
    "int32": "int, signed, signed int, int32_t, i32",
    "uint32": "unsigned, unsigned int, uint, uint32_t, u32",
    "int64": "long, long int, long long, long long int, longlong, int64_t, i64, ssize_t, "
    "ptrdiff_t, intptr_t",
    "uint64": "unsigned long, unsigned long int, unsigned long long, unsigned long long int, "
    "ulong, ulonglong, uint64_t, u64, size_t, uintptr_t",
    "float16": "half, __half, _Float16, __fp16, fp16",
    "bfloat16": "__bf16, __nv_bfloat16, __hip_bfloat16, hip_bfloat16, bf16",
    "float8_e4m3fn": "__nv_fp8_e4m3, __hip_fp8_e4m3, fp8e4nv",
    "float8_e5m2": "__nv_fp8_e5m2, __hip_fp8_e5m2, fp8e5",
    "float8_e4m3fnuz": "__hip_fp8_e4m3_fnuz, fp8e4b8",
    "float8_e5m2fnuz": "__hip_fp8_e5m2_fnuz, fp8e5b16",
    "float32": "float, fp32",
    "float64": "double, fp64",
    "complex64": "complex<float>, cuFloatComplex, cuComplex, hipFloatComplex, hipComplex",
    "complex128": "complex<double>, cuDoubleComplex, hipDoubleComplex",
}
_DTYPES = {word: name for name, words in _SPELLINGS.items() for word in words.split(", ")}
_QUALIFIERS = re.compile(
    r"\b(const|volatile|struct|_*restrict_*|_*global|_*constant|_*local|AS\d+|(cuda::)?std::"
    r"(__\w+::)?|thrust::(THRUST_\w+::)?)(?:\b|(?<=:))"
)
_VECTORS = [
    re.compile(r"(\w+?)(2|3|4|8|16|1)"),
    re.compile(r"HIP_vector_type<(.+), (\d+)u?>"),
    re.compile(r"(.+) __vector\((\d+)\)"),
]


class Field(NamedTuple):
    """One number in a struct, however deeply it is nested."""

    offset: int
    kind: str  # NumPy's letter, or "n" for an integer of either sign: a char, enum or pointer
    size: int
    target: "CType | None" = None  # a pointer's type


@dataclass(frozen=True)
class CType:
    """For a pointer, `dtype`, `lanes` and `size` describe what it points at."""

    text: str
    pointer: bool = False
    const: bool = False  # a pointer that the kernel only reads through
    dtype: str | None = None  # NumPy's name; None for void and for structs
    lanes: int = 1  # of a vector type
    size: int | None = None  # of a struct, where the compiler told us
    name: str | None = None  # of the parameter, where the declaration has it
    divisor: int = 1  # of the value or address, if the kernel was compiled to assume one
    # Of a struct, in order. One whose type the compiler could not tell has the kind "o".
    # One of no size says that the offsets of the others are in doubt.
    members: tuple[Field, ...] = ()

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The members whose types are known."""
        return tuple(member for member in self.members if member.kind != "o")

    @property
    def holds_pointers(self) -> bool:
        """Whether it points at pointers, or at structs that are known to have some."""
        is_table = len(split_outside_brackets(self.text, "*")) > 2
        return is_table or any(member.target for member in self.members)

    @property
    def void(self) -> bool:
        return re.fullmatch(r"\s*void[\s*]*", _QUALIFIERS.sub("", self.text)) is not None


def itemsize(dtype: str) -> int:
    """From its name, since NumPy may not know the type."""
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


def element_sizes(ctype: CType) -> tuple[int, ...]:
    """The sizes that its number or vector may have; none if it is something else."""
    if ctype.dtype is None:
        return ()
    lanes = (3, 4) if ctype.lanes == 3 else (ctype.lanes,)
    return tuple(itemsize(ctype.dtype) * count for count in lanes)


def _element(words: str) -> tuple[str | None, int]:
    if words in _DTYPES:
        return _DTYPES[words], 1
    if words == "dim3":
        return "uint32", 3
    for pattern in _VECTORS:
        if (found := pattern.fullmatch(words)) and found[1] in _DTYPES:
            return _DTYPES[found[1]], int(found[2])
    return None, 1


def _split_name(text: str) -> tuple[str, str | None]:
    """Separates `float* x` into its type and its name."""
    found = re.fullmatch(r"(.*[\s*])([A-Za-z_]\w*)", text)
    if not found or _QUALIFIERS.fullmatch(found[2]) or found[2] in ("int", "char", "short", "long"):
        return text, None
    return (found[1].strip(), found[2]) if _QUALIFIERS.sub("", found[1]).strip() else (text, None)


def parse_type(text: str, size: int | None = None) -> CType:
    text = " ".join(text.split())
    if triton := re.fullmatch(r"\*(k?)(\w+)", text):
        return CType(text, True, bool(triton[1]), _DTYPES.get(triton[2]))
    text, name = _split_name(text)
    *pointees, last = split_outside_brackets(text, "*")
    if not pointees:
        dtype, lanes = _element(" ".join(_QUALIFIERS.sub("", last).split()))
        pointer = "(*)" in re.sub(r"<.*>", "", text) or any(w[:3] == "(*)" for w in _words(text))
        return CType(text, pointer, False, dtype, lanes, size, name)
    target = pointees[-1]
    const = any(word in ("const", "constant", "__constant") for word in _words(target))
    dtype, lanes = _element(" ".join(_QUALIFIERS.sub("", target).split()))
    if len(pointees) > 1:
        dtype, lanes = "uint64", 1  # a table of addresses
    elif const:
        text = re.sub(r"^(.+) const\*", r"const \1*", text)
    return CType(text, True, const, dtype, lanes, size, name)


def _words(text: str) -> list[str]:
    return split_outside_brackets(text, " ")


def parse_signature(text: str) -> tuple[CType, ...]:
    """Reads `float, const float*, int`; parameter names are allowed."""
    if text.strip() in ("", "void"):
        return ()
    return tuple(parse_type(part) for part in split_outside_brackets(text, ","))
