"""Checks every dense matrix instruction of the processor against NumPy."""

import os
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_array_equal

from . import hip

# LLVM's builtins, which are named for the result's type, the shape and the factors' types.
SHAPES = "32x32x1f32 16x16x1f32 4x4x1f32 32x32x2f32 16x16x4f32 16x16x4f64 4x4x4f64"
SHAPES += " 32x32x4f16 16x16x4f16 4x4x4f16 32x32x8f16 16x16x16f16 32x32x4i8 16x16x4i8 4x4x4i8"
SHAPES += " 32x32x4bf16_1k 16x16x4bf16_1k 4x4x4bf16_1k 32x32x8bf16_1k 16x16x16bf16_1k"
OWN_SHAPES = {
    "gfx90a": "32x32x8i8 16x16x16i8 32x32x2bf16 16x16x2bf16 4x4x2bf16 32x32x4bf16 16x16x8bf16",
    "gfx942": "32x32x16_i8 16x16x32_i8 16x16x8_xf32 32x32x4_xf32 "
    + " ".join(
        f"{shape}_{a}_{b}"
        for shape in ("16x16x32", "32x32x16")
        for a in ("fp8", "bf8")
        for b in ("fp8", "bf8")
    ),
}
SEVERAL_BLOCKS = ("x1f32", "x4f16", "x4i8", "x4bf16_1k", "x2bf16")
KERNEL = """
extern "C" __global__ void {name}(char *out, const char *a, const char *b) {{
    typedef {sum} Sums __attribute__((ext_vector_type({sums})));
    typedef {factor} Factors;
    {held} &d = (({held} *)out)[threadIdx.x];
    d = __builtin_amdgcn_mfma_{builtin}(
        ((Factors *)a)[threadIdx.x], ((Factors *)b)[threadIdx.x], {c}, {cbsz}, {abid}, {blgp});
}}
"""


class Case(NamedTuple):
    shape: str
    cbsz: int = 0
    abid: int = 0
    blgp: int = 0
    constant: bool = False  # whether C is 2 everywhere

    @property
    def name(self) -> str:
        return "mfma_" + "_".join(map(str, self))

    @property
    def types(self) -> tuple[str, str]:
        words = self.shape.lstrip("0123456789x").removesuffix("_1k").strip("_").split("_")
        return words[0], words[-1]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of blocks, the side of each, and the length of its sums."""
        size, _, rest = self.shape.split("x", 2)
        depth = int(rest[: len(rest) - len(rest.lstrip("0123456789"))])
        blocks = 64 // int(size) if self.shape.endswith(SEVERAL_BLOCKS) else 1
        return 4 if self.shape == "4x4x4f64" else blocks, int(size), depth

    @property
    def result(self) -> str:
        return {"f64": "f64", "i8": "i32"}.get(self.types[0], "f32")


def source(case: Case) -> str:
    blocks, size, depth = case.sizes
    each, sums = blocks * size * depth // 64, blocks * size * size // 64
    scalar = {"f16": "_Float16", "bf16": "short", "xf32": "float"}.get(case.types[0])
    whole = {"f32": "float", "f64": "double"}.get(case.types[0], "int" if each == 4 else "long")
    return KERNEL.format(
        **case._asdict(),
        name=case.name,
        builtin=f"{case.result}_{case.shape}",
        sum={"f64": "double", "i32": "int", "f32": "float"}[case.result],
        sums=sums,
        held="Sums" if sums > 1 else "double",
        factor=f"{scalar} __attribute__((ext_vector_type({each})))" if scalar else whole,
        c="Sums(2)" if case.constant else "d",
    )


def encoded(values: np.ndarray, kind: str) -> np.ndarray:
    """Whole numbers from -7 to 7, which every type holds exactly."""
    bits = values.astype("f4").view("u4")
    if kind in ("fp8", "bf8"):
        fraction, bias = (3, 8) if kind == "fp8" else (2, 16)
        size = ((bits & 0x7FFFFFFF) >> 23 - fraction) - (127 - bias << fraction)
        return np.where(values, size | bits >> 31 << 7, 0).astype("u1")
    if kind == "bf16":
        return (bits >> 16).astype("u2")
    if kind == "xf32":  # it ignores these bits
        return np.where(values, bits | 0x1FFF, 0).astype("u4")
    return values.astype({"i8": "i1", "f16": "f2", "f32": "f4", "f64": "f8"}[kind])


def by_lane(matrices: np.ndarray, case: Case) -> np.ndarray:
    """From [block, row, column] to [lane, register]."""
    blocks, size, _ = case.sizes
    if case.shape == "4x4x4f64":
        return matrices.transpose(1, 0, 2).reshape(64, 1)
    if size == 4:
        return matrices.transpose(0, 2, 1).reshape(64, 4)
    runs = matrices.reshape(blocks, -1, 64 // size, 1 if case.result == "f64" else 4, size)
    return runs.transpose(2, 4, 0, 1, 3).reshape(64, -1)


def check(module: hip.Module, case: Case) -> None:
    random, (blocks, size, depth) = np.random.default_rng(2), case.sizes
    a, b = random.integers(-7, 8, (2, 64, blocks * size * depth // 64))
    c = random.integers(-99, 99, (blocks, size, size))
    out = by_lane(c, case).astype({"f64": "f8", "i32": "i4", "f32": "f4"}[case.result], order="C")
    module.run(case.name, 1, 64, out, *map(encoded, (a, b), case.types))
    if case.result == "f64":
        a, b, c = (-x if case.blgp >> bit & 1 else x for bit, x in enumerate((a, b, c)))
    else:
        quarters = ["0123", "0101", "2323", "1230", "0000", "1111", "2222", "3333"][case.blgp]
        b = b.reshape(4, -1)[list(map(int, quarters))].reshape(64, -1)
    a, b = (x.reshape(-1, blocks, size, x.shape[1]) for x in (a, b))
    a = a[:, (np.arange(blocks) >> case.cbsz << case.cbsz) + case.abid]
    expected = np.einsum("gbik,gbjk->bij", a, b) + (2 if case.constant else c)
    assert_array_equal(out, by_lane(expected, case), case.name)


def main() -> None:
    arch = os.environ["VGPU_ARCH"]
    cases = [Case(shape) for shape in f"{SHAPES} {OWN_SHAPES[arch]}".split()]
    cases += [Case("16x16x1f32", blgp=pattern) for pattern in range(1, 8)]
    cases += [Case("4x4x4f16", cbsz=2, abid=3), Case("32x32x1f32", cbsz=1, abid=1)]
    cases += [Case(shape, constant=True) for shape in ("16x16x4f32", "16x16x4f64", "4x4x4i8")]
    if arch == "gfx942":
        cases += [Case("16x16x4f64", blgp=bits) for bits in (1, 3, 6)]
    module = hip.Module(hip.build("".join(map(source, cases))))
    for case in cases:
        check(module, case)
    print(len(cases))


if __name__ == "__main__":
    main()
