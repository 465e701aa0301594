"""The Triton kernel of `tuning.py`, with its 16 configs."""

import itertools

import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps)
    for rows, columns, depth, warps in itertools.product((64, 128), (64, 128), (32, 64), (4, 8))
]


@triton.jit
def matmul(c, a, b, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, n, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * n + steps[None, :])
        right = tl.load(b + steps[:, None] * n + columns[None, :])
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.float16))
