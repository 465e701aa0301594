"""What is read from source text for messages is right, or else absent."""

import pytest

from hsastream.compiler.reading import lines_called, parameter_names

KERNEL = "__global__ void k(int* x, int n) {}\n"


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void k(int* x, int n)  // a remark\n{}",
        "__global__ void k(int* x /* [n, 2] (rows) */, // int m,\r\n int n) /* { */ {}",
        "// __global__ void k(int* old, int m) {}\n" + KERNEL,
        "auto text = R\"(void k(int* a, int b) {})\"; char c = '\"'; int i = 1'000;\n" + KERNEL,
        "__global__ void k(int* a, int b);\n" + KERNEL,
        "__device__ void k(float* a, float b) {}\n" + KERNEL,
        "__global__ void k([[maybe_unused]] int* x, decltype(sizeof(1)) n = 4) noexcept {}",
        "#define KERNEL __global__ void\nKERNEL\nk(int* __restrict__ x, int n)\n{}",
    ],
)
def test_names(source):
    assert parameter_names(source, "k", 2) == ["x", "n"]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("__global__ void k(float* y, int n) {}\n" + KERNEL, [None, "n"]),
        ("#if A\n__global__ void k(int* n, int x) {}\n#else\n" + KERNEL + "#endif", [None, None]),
        ("#define R __restrict__\n__global__ void k(int* R, int n) {}", [None, "n"]),
        ("__global__ void k(int* x,\n#if A\nint a\n#else\nint b\n#endif\n) {}", [None, None]),
        ('#include "k.cu"\n__device__ void k(int* a, int b) {}', [None, None]),
    ],
)
def test_doubt_gives_no_name(source, names):
    assert parameter_names(source, "k", 2) == names


def test_lines_follow_the_directives():
    text = 'a;\n/*\n#line 1\n*/\nb;\n#line 20\nc;\n# 1 "./made.py"\nd;'
    places = [("own", 5), ("own", 20), ("made.py", 1), ("own", 7)]
    assert [lines_called(text, "own", *place) for place in places] == [["b;"], ["c;"], ["d;"], []]
    assert lines_called("#if A\n#line 3\n#endif\na;", "own", "own", 4) == []
