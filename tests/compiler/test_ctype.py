"""Reading parameter types."""

import pytest

from hsastream.compiler.ctype import parse_signature, parse_type
from hsastream.compiler.demangle import split_function


@pytest.mark.parametrize(
    ("text", "pointer", "const", "dtype", "lanes", "name"),
    [
        ("float", False, False, "float32", 1, None),
        ("unsigned long long n", False, False, "uint64", 1, "n"),
        ("unsigned int", False, False, "uint32", 1, None),
        ("const float *__restrict__ x", True, True, "float32", 1, "x"),
        ("float const*", True, True, "float32", 1, None),
        ("float* const", True, False, "float32", 1, None),
        ("float const**", True, False, "uint64", 1, None),
        ("Box<const int*>*", True, False, None, 1, None),
        ("HIP_vector_type<int, 2u>", False, False, "int32", 2, None),
        ("uchar16*", True, False, "uint8", 16, None),
        ("int8", False, False, "int32", 8, None),
        ("float16*", True, False, "float32", 16, None),
        ("cuda::std::complex<float>*", True, False, "complex64", 1, None),
        ("*fp16", True, False, "float16", 1, None),
    ],
)
def test_spellings(text, pointer, const, dtype, lanes, name):
    found = parse_type(text)
    assert (found.pointer, found.const, found.dtype) == (pointer, const, dtype)
    assert (found.lanes, found.name) == (lanes, name)


def test_commas_inside_templates_do_not_split():
    assert [ctype.text for ctype in parse_signature("Pair<int, char>, int")] == [
        "Pair<int, char>",
        "int",
    ]
    assert parse_signature(" void ") == ()


def test_splitting_a_symbol():
    assert split_function("saxpy") == ("saxpy", None)
    assert split_function("_Z4fillIlEvPT_S0_") == ("fill<long>", "long*, long")
    assert split_function("_Z1fPFviEDF16_") == ("f", "void (*)(int), half")
    assert split_function("_Z") == ("_Z", None)
