"""Seeded kernels that diverge, shuffle, vote, wait and use atomics give one answer (promise 12)."""

import random

import numpy as np
import pytest

import hsastream as hs
from tests.compiler.test_language import run
from tests.conftest import require

GRID, BLOCK, CELLS, KERNELS = 2, 96, 8, 4

# A shuffle from a lane outside the mask has no defined value, so `from` drops it.
OPENING = """
__device__ unsigned from(unsigned mask, unsigned lane, unsigned value) {
    return mask >> lane & 1 ? value : 77;
}
"""
KERNEL = """
__global__ void k{number}(unsigned *values, unsigned *totals) {{
    __shared__ unsigned room[{block}], cells[{cells}];
    unsigned t = threadIdx.x, lane = t % 32, at = blockIdx.x * {block} + t;
    unsigned x = values[at], m0 = ~0u;
    if (t < {cells}) cells[t] = 0;
    __syncthreads();
    {body}
    __syncthreads();
    values[at] = x + cells[t % {cells}];
}}
"""


class Writer:
    """Writes statements whose result CUDA defines. At depth n, `mn` has the lanes that are there.

    With `ask`, each operation takes its mask from `__activemask()`, and no branch has a vote.
    Masks have 32 or 64 bits, and outside branches some operations have none.
    """

    def __init__(self, seed, ask):
        self.random, self.ask = random.Random(seed), ask

    def condition(self):
        n = self.random.randrange(1, 30)
        forms = [f"x >> {n} & 1", f"(x >> {n}) % 5", f"lane < {n}", f"t % {n + 1}", "t & 32"]
        return f"({self.random.choice(forms)}) != 0"

    def call(self, name, mask, operands):
        forms = [f"__{name}_sync({mask}, {operands})", f"__{name}_sync((size_t){mask}, {operands})"]
        if mask == "m0" and name != "match_any":
            forms.append(f"(unsigned)__{name}({operands})")
        return self.random.choice(forms)

    def shuffle(self, mask):
        width = self.random.choice([4, 8, 16, 32, 32, 32])
        by, within = self.random.randrange(width), f"lane % {width}"
        name, operand, source = self.random.choice(
            [
                ("shfl", "x >> 9 & 31", f"lane - {within} + (x >> 9) % {width}"),
                ("shfl_up", by, f"{within} >= {by} ? lane - {by} : lane"),
                ("shfl_down", by, f"{within} + {by} < {width} ? lane + {by} : lane"),
                ("shfl_xor", by, f"lane ^ {by}"),
            ]
        )
        last = f", {width}" if width < 32 else ""
        return f"from({mask}, {source}, {self.call(name, mask, f'x, {operand}{last}')})"

    def vote(self, mask):
        name = self.random.choice(["ballot", "ballot", "any", "all", "match_any"])
        operand = "x >> 7 & 3" if name == "match_any" else self.condition()
        return self.call(name, mask, operand)

    def atomic(self):
        """Each cell has one kind of operation, so that their order does not matter."""
        kind = self.random.randrange(4)
        cell = f"{self.random.choice(['cells', 'totals'])} + {2 * kind} + (x >> 5 & 1)"
        return f"atomic{['Add', 'Xor', 'Max', 'Sub'][kind]}({cell}, x);"

    def barrier(self):
        other = f"(t + {self.random.randrange(BLOCK)}) % {BLOCK}"
        count = f"__syncthreads_count({self.condition()})"
        return f"room[t] = x; __syncthreads(); x ^= room[{other}] >> 3; x += {count};"

    def branch(self, depth):
        outer, inner, taken = f"m{depth}", f"m{depth + 1}", f"taken{depth}"
        if self.ask:
            one, other = self.block(depth + 1), self.block(depth + 1)
            return f"if ({self.condition()}) {{\n{one} }}\nelse {{\n{other} }}"
        return (
            f"{{ bool {taken} = {self.condition()};\n"
            f"unsigned {inner} = __ballot_sync({outer}, {taken});\n"
            f"if ({taken}) {{\n{self.block(depth + 1)} }}\n"
            f"else {{ {inner} ^= {outer};\n{self.block(depth + 1)} }} }}"
        )

    def loop(self, depth):
        inner, left = f"m{depth + 1}", f"left{depth}"
        if self.ask:
            return f"for (int {left} = x >> 11 & 3; {left}--;) {{\n{self.block(depth + 1)} }}"
        return (
            f"for (unsigned {left} = x >> 11 & 3, {inner} = m{depth};; {left}--) {{\n"
            f"{inner} = __ballot_sync({inner}, {left}); if (!{left}) break;\n"
            f"{self.block(depth + 1)} }}"
        )

    def statement(self, depth):
        mask = "__activemask()" if self.ask else f"m{depth}"
        forms = [
            lambda: f"x = x * 2654435761u + {self.shuffle(mask)};",
            lambda: f"x = x * 2246822519u + {self.vote(mask)};",
            self.atomic,
        ]
        if depth < 3:
            forms += [lambda: self.branch(depth), lambda: self.loop(depth)]
        if depth == 0:
            forms.append(self.barrier)
        return self.random.choice(forms)()

    def block(self, depth):
        count = self.random.randint(1, 3) if depth else 8
        return "\n".join(self.statement(depth) for _ in range(count))

    def kernel(self, number):
        return KERNEL.format(number=number, block=BLOCK, cells=CELLS, body=self.block(0))


async def results(backend, kernels, values, options):
    async with hs.open_device(backend) as device:
        module = await device.compile(OPENING + "".join(kernels), options, language="cuda")
        totals = np.zeros(CELLS, np.uint32)
        return [
            np.concatenate(
                await run(device, module[f"k{n}"], values, totals, grid=GRID, block=BLOCK)
            )
            for n in range(len(kernels))
        ]


# NVIDIA does not promise which lanes `__activemask()` finds after a branch.
@pytest.mark.parametrize(
    ("gpu", "seed", "ask"), [("hsa", 0, False), ("hsa", 1, True), ("cuda", 0, False)]
)
async def test_cpu_agrees_with_a_gpu(gpu, seed, ask):
    require(gpu)
    writer = Writer(seed, ask)
    kernels = [writer.kernel(number) for number in range(KERNELS)]
    values = np.random.default_rng(seed).integers(2**32, size=GRID * BLOCK, dtype=np.uint32)
    options = ["-DHS_CHECK_WARPS=0"] if ask else []  # so that `hsa` runs both ways
    ours, theirs = [await results(name, kernels, values, options) for name in (require("cpu"), gpu)]
    for kernel, one, other in zip(kernels, ours, theirs, strict=True):
        assert one.tolist() == other.tolist(), kernel
