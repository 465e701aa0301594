"""Checks kernels' results against NumPy. The arguments are compiler options."""

import os
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from . import hip

N = 256

# C expressions of a and b, and what they should give.
INTEGER = {
    "a + b": lambda a, b: a + b,
    "a * b - a": lambda a, b: a * b - a,
    "a / b": lambda a, b: (a - np.fmod(a, b)) // b,
    "a % b": np.fmod,
    "a / 7": lambda a, _: (a - np.fmod(a, 7)) // 7,
    "a >> (b & 7)": lambda a, b: a >> (b & 7),
    "a << (b & 7) ^ ~b": lambda a, b: a << (b & 7) ^ ~b,
    "a < b ? a : b": np.minimum,
    "__builtin_elementwise_add_sat(a, a)": lambda a, _: saturated(2 * a.astype(object), a.dtype),
    "__builtin_popcountg((unsigned char)a)": lambda a, _: np.bitwise_count(a.astype("u1")),
    "(float)(a / 2)": lambda a, _: ((a - np.fmod(a, 2)) // 2).astype("f4"),
}
EXACT = {
    "a - b": lambda a, b: a - b,
    "-a * b": lambda a, b: -a * b,
    "a / b": lambda a, b: a / b,
    "a < b ? a : b": np.minimum,
    "__builtin_elementwise_floor(a)": lambda a, _: np.floor(a),
    "__builtin_elementwise_sqrt(a < 0 ? -a : a)": lambda a, _: np.sqrt(abs(a)),
    "(int)a": lambda a, _: np.trunc(a),
    "(_Float16)(float)a": lambda a, _: a.astype("f4").astype("f2"),
    "__builtin_isinf(a / (b - b))": lambda a, _: a != 0,
}
APPROXIMATE = {
    "exp(a)": lambda a, _: np.exp(a),
    "log(fabs(a))": lambda a, _: np.log(abs(a)),
    "sin(a * (T)0x1p40)": lambda a, _: np.sin(a * 2.0**40),
    "atan2(a, b)": np.arctan2,
    "pow(fabs(a), b / 8)": lambda a, b: abs(a) ** (b / 8),
}
TYPES = {
    "int8": ("signed char", INTEGER),
    "uint16": ("unsigned short", INTEGER),
    "int32": ("int", INTEGER),
    "uint32": ("unsigned", INTEGER),
    "int64": ("long", INTEGER),
    "float16": ("_Float16", EXACT),
    "float32": ("float", EXACT | APPROXIMATE),
    "float64": ("double", EXACT | APPROXIMATE),
}


def saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(np.promote_types(dtype, "i4") if dtype.itemsize < 4 else dtype)
    return np.clip(values, limits.min, limits.max)


def arithmetic_source(name: str) -> str:
    c_type, expressions = TYPES[name]
    rows = "".join(f"out[{k * N} + i] = {text};\n" for k, text in enumerate(expressions))
    return f"""
        KERNEL on_{name}({c_type} *out, const {c_type} *in) {{
            using T = {c_type};
            int i = INDEX;
            T a = in[i], b = in[{N} + i];
            {rows}
        }}"""


def random_operands(name: str) -> np.ndarray:
    random = np.random.default_rng(1)
    if name.startswith("float"):
        return random.uniform(-20, 20, (2, N)).astype(name)
    operands = random.integers(np.iinfo(name).min, np.iinfo(name).max, (2, N), name)
    operands[1] >>= random.integers(0, 8 * operands.itemsize - 2, N, name)
    operands[1, operands[1] == 0] = 3
    return operands


def check_arithmetic(module: hip.Module, name: str) -> None:
    expressions = TYPES[name][1]
    operands, out = random_operands(name), np.zeros((len(expressions), N), name)
    module.run(f"on_{name}", 2, N // 2, out, operands)
    for row, (text, function) in zip(out, expressions.items(), strict=True):
        if text in APPROXIMATE:
            expected = function(*operands.astype("f8"))
            assert_allclose(row, expected, 4 * np.finfo(name).eps, err_msg=f"{name}: {text}")
        else:
            expected = function(*operands).astype("i8" if "_sat" in text else name).astype(name)
            assert_array_equal(row, expected, f"{name}: {text}")


def check_shuffles(module: hip.Module, x: np.ndarray) -> None:
    out, i = np.zeros((7, N), "i4"), np.arange(N)
    module.run("shuffles", 1, N, out, x)
    first = i - i % 64
    expected = [
        x[i ^ 5],
        np.where(i % 64 < 3, x, x[i - 3]),
        (x > 0).reshape(-1, 64).sum(1).repeat(64),
        np.where(i % 16 < 2, -1, x[i - 2]),
        x[i ^ 1],
        x[first + (i - 1) % 64],
        x[first + 7],
    ]
    assert_array_equal(out, expected)


def check_atomics(module: hip.Module, x: np.ndarray) -> None:
    out = np.zeros(20, "i4")
    module.run("integer_atomics", 2, N // 2, out, x)
    expected = [*np.bincount(x & 15), x.min(), x.max(), np.bitwise_xor.reduce(x), N % 100]
    assert_array_equal(out, expected)
    sums, quarters = np.zeros(2), (x & 63) / 4
    module.run("float_atomics", 2, N // 2, sums, quarters)
    assert_array_equal(sums, [quarters.sum()] * 2)


def check_memory(module: hip.Module, x: np.ndarray) -> None:
    out, i = np.zeros((4, N), "i4"), np.arange(N)
    module.run("lds", 2, 128, out, x)
    mirrored = x[i ^ 127]
    assert_array_equal(out, [mirrored.astype("i1"), mirrored.astype("u2"), mirrored, mirrored])
    expectations = {
        "scratch": (x & 63) * i,
        "recursion": np.array([0, 1, 1, 2, 3, 5, 8, 13])[x & 7],
        "buffer_range": np.select([i < 100, i < 200], [x + 1, 1], -1),
    }
    for name, expected in expectations.items():
        out = np.full(N, -1, "i4")
        module.run(name, 2, 128, out, x)
        assert_array_equal(out, expected, name)
    module.run("half_loads", 1, 1, out, np.array([0x12345678], "i4"))
    assert_array_equal(out[:2], [0x5678, 0x56780000])


def check_indexing(module: hip.Module) -> None:
    out, (one, two, four) = np.zeros(5, "u4"), np.array([1, 2, 4], "f4").view("u4")
    module.run("indexed", 1, 1, out)
    assert_array_equal(out, [1 + 7, two + two, two + two, 1 + four, 1 + two + one])


def check_tiny_floats(module: hip.Module) -> None:
    out, x = np.zeros((2, N), "f4"), np.geomspace(1e-4, 240, N, dtype="f4")
    module.run("tiny_floats", 1, N, out, x)
    for row, (fraction_bits, least_exponent) in zip(out, [(3, -7), (2, -15)], strict=True):
        step = 2 ** (np.maximum(np.floor(np.log2(x)), least_exponent) - fraction_bits)
        assert_array_equal(row, np.rint(x / step) * step)


def main() -> None:
    source = Path(__file__).with_suffix(".hip").read_text() + "".join(map(arithmetic_source, TYPES))
    module = hip.Module(hip.build(source, *sys.argv[1:]))
    for name in TYPES:
        check_arithmetic(module, name)
    for check in check_shuffles, check_atomics, check_memory:
        check(module, random_operands("int32")[0])
    check_indexing(module)
    if os.environ["VGPU_ARCH"] == "gfx942":
        check_tiny_floats(module)
    module.run("wait_for_last", 3, 128, np.zeros(1, "i4"))
    module.launch("greet", 1, 2)
    hip.call("hipDeviceSynchronize")


if __name__ == "__main__":
    main()
