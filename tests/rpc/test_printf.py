"""The formatter, against the C library's."""

import ctypes
import math
import random
import struct

import pytest

from hsastream.rpc import printf

LIBC = ctypes.CDLL(None)
EDGES = [0, -0.0, 0.5, 1.5, 2.5, 1e-5, 9.5, 5e-324, 1e300, math.inf, -math.inf, math.nan, -math.nan]


def padded(text):
    return text + bytes(8 - len(text) % 8)


def word(value):
    return struct.pack("<Q", value % 2**64)


def draw(chance):
    """A conversion, with each of its arguments as C and the wire take it."""
    arguments = []

    def count(most):
        if chance.random() < 0.2:
            # glibc pads a real with zeros on the right for `%0*f` and a negative width; C does not.
            value = chance.randint(0 if "0" in flags else -most, most)
            arguments.append((ctypes.c_int(value), word(value % 2**32)))
            return "*"
        return str(chance.randint(1, most)) if chance.random() < 0.6 else ""

    kind = chance.choice("diuoxXcspaAeEfFgG")
    flags = "".join(chance.sample("-+ #0", chance.choice([0, 0, 1, 2, 3])))
    text = "%" + flags + count(24)
    text += "." + count(20) if chance.random() < 0.4 else ""
    if kind in "aAeEfFgG":
        raw = struct.unpack("<d", chance.randbytes(8))[0]
        value = chance.choice([chance.choice(EDGES), raw, chance.uniform(-1e4, 1e4)])
        arguments.append((ctypes.c_double(value), struct.pack("<d", value)))
    elif kind == "s":
        value = chance.choice([b"", b"hi", b"exactly8", "naïve %d text".encode()])
        arguments.append((ctypes.c_char_p(value), padded(value)))
    else:
        value = chance.choice([0, -1, chance.getrandbits(chance.randint(1, 64))])
        text += chance.choice(["", "hh", "h", "l", "ll", "z", "j", "t"]) * (kind not in "cp")
        arguments.append((ctypes.c_uint64(value), word(value)))
    return text + kind, arguments


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_snprintf(seed):
    chance, output = random.Random(seed), ctypes.create_string_buffer(4096)
    for _ in range(5000):
        parts = [draw(chance) for _ in range(chance.randint(0, 3))]
        text = "".join(part + chance.choice(["", " é", "%%"]) for part, _ in parts).encode()
        arguments = [argument for _, taken in parts for argument in taken]
        size = LIBC.snprintf(output, ctypes.c_size_t(4096), text, *(c for c, _ in arguments))
        message = padded(text) + b"".join(wire for _, wire in arguments)
        assert printf.render_message(message) == output.raw[:size], text


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        (b"%v4hld", [struct.pack("<4i", -1, 2, 3, 4)], b"-1,2,3,4"),
        (b"%2.2v3hlf|%c", [struct.pack("<4f", 1, 2, 3, 99), b"A\0\0\0"], b"1.00,2.00,3.00|A"),
        (b"%#v4hhx", [bytes([250, 251, 0, 253])], b"0xfa,0xfb,0,0xfd"),
        (
            b"%v2hf %v2lg",
            [struct.pack("<2e", 1, 2), struct.pack("<2d", 3, 4)],
            b"1.000000,2.000000 3,4",
        ),
        (
            b"%f %ld %s.",
            [struct.pack("<f", 1.5), struct.pack("<i", -2), b"ab\0\0"],
            b"1.500000 -2 ab.",
        ),
    ],
)
def test_opencl_forms(text, values, expected):
    assert printf.render(text, printf.Sized(values)) == expected


@pytest.mark.parametrize(
    ("text", "data", "expected"),
    [
        (b"a%nb%d", word(0xDEAD0000) + word(7), b"ab7"),
        (b"%d and %s and %*d", word(1), b"1 and %s and %*d"),
        (b"%d", word(1) + word(2), b"1"),
        (b"%y %1$d 100%", word(1), b"%y %1$d 100%"),
        (b"%s %d", word(0x7F12_3456_7800) + word(5), b"(string at 0x7f1234567800) 5"),
        (b"%.2s|%d", padded(b"longer than a word") + word(5), b"lo|5"),
        (b"%" + b"9" * 5000 + b"d", word(1), b"1".rjust(65536)),
    ],
    ids=range(7),
)
def test_what_c_leaves_undefined(text, data, expected):
    assert printf.render_message(padded(text) + data) == expected


def test_noise_never_raises():
    chance = random.Random(0)
    for _ in range(20_000):
        text = bytes(chance.choices(b"%%%%-+#0*.v2348hlLsdnafgcxp$\xff", k=chance.randint(0, 12)))
        values = [chance.randbytes(chance.randint(0, 9)) for _ in range(chance.randint(0, 4))]
        assert isinstance(printf.render(text, printf.Sized(values)), bytes)
        assert isinstance(printf.render_message(padded(text) + b"".join(values)), bytes)
