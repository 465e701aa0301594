"""How long tuning takes on an NVIDIA GPU, beside Kernel Tuner and Triton's autotuner.

Each contender runs in a new process with empty caches, and some run again in a second one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

import hsastream as hs

N = 2048
MATMUL = """
#define ROWS (block_size_y * tile_y)
#define COLUMNS (block_size_x * tile_x)
extern "C" __global__ void matmul(float* c, const float* a, const float* b, int n) {
    __shared__ float left[ROWS][depth], right[depth][COLUMNS];
    const int x = threadIdx.x, y = threadIdx.y, id = y * block_size_x + x;
    const int row = blockIdx.y * ROWS, column = blockIdx.x * COLUMNS;
    float sums[tile_y][tile_x] = {};
    for (int start = 0; start < n; start += depth) {
        for (int i = id; i < ROWS * depth; i += block_size_x * block_size_y)
            left[i / depth][i % depth] = a[(row + i / depth) * n + start + i % depth];
        for (int i = id; i < depth * COLUMNS; i += block_size_x * block_size_y)
            right[i / COLUMNS][i % COLUMNS] = b[(start + i / COLUMNS) * n + column + i % COLUMNS];
        __syncthreads();
        #pragma unroll
        for (int k = 0; k < depth; k++)
            #pragma unroll
            for (int i = 0; i < tile_y; i++)
                #pragma unroll
                for (int j = 0; j < tile_x; j++)
                    sums[i][j] += left[y + i * block_size_y][k] * right[k][x + j * block_size_x];
        __syncthreads();
    }
    #pragma unroll
    for (int i = 0; i < tile_y; i++)
        #pragma unroll
        for (int j = 0; j < tile_x; j++)
            c[(row + y + i * block_size_y) * n + column + x + j * block_size_x] = sums[i][j];
}"""
AXES = {
    "block_size_x": [16, 32, 64],
    "block_size_y": [4, 8, 16],
    "tile_x": [1, 2, 4, 8],
    "tile_y": [1, 2, 4, 8],
    "depth": [16, 32],
}
RESTRICTION = "block_size_x * block_size_y <= 512 and block_size_x * tile_x <= 128"
STRATEGIES = ("genetic_algorithm", "dual_annealing", "bayes_opt")
TRIALS = 40  # for each of those

Outcome = tuple[float, Any]  # the seconds, and the choice


def fits(block_size_x: int, block_size_y: int, tile_x: int) -> bool:
    return block_size_x * block_size_y <= 512 and block_size_x * tile_x <= 128


def inputs() -> tuple[Any, Any]:
    return tuple(np.random.default_rng(0).random((2, N, N), np.float32))


async def matmul_case(device: hs.Device) -> Callable[..., Any]:
    a, b = [await device.upload(each) for each in inputs()]
    c = device.zeros((N, N), np.float32)
    await c.wait_idle()

    async def case(**params: int) -> hs.Bound:
        module = await device.compile(MATMUL, [f"-D{name}={n}" for name, n in params.items()])
        block = params["block_size_x"], params["block_size_y"]
        grid = N // (block[0] * params["tile_x"]), N // (block[1] * params["tile_y"])
        return module["matmul"].bind(c, a, b, N, grid=grid, block=block)

    return case


async def ours(max_time: float | None = None) -> Outcome:
    async with hs.open_device("cuda") as device:
        case, start = await matmul_case(device), time.perf_counter()
        best = await hs.bench.tune(device, case, axes=AXES, where=fits, max_time=max_time)
        return time.perf_counter() - start, best


async def judge(choices: list[dict[str, int]]) -> Outcome:
    """The count of cases, and each choice's time over the best, from a sweep and then a final."""
    async with hs.open_device("cuda") as device:
        case, quick = await matmul_case(device), {"warmup": 0, "max_time": 0.01}
        report = await hs.bench.sweep(device, case, axes=AXES, where=fits, **quick)
        leaders = [row.params for row in sorted(report, key=lambda row: row.median)[:6]]
        axes, settings = {"params": [*choices, *leaders]}, {"noise": 0.002, "max_time": 0.3}
        final = await hs.bench.sweep(device, lambda params: case(**params), axes=axes, **settings)
    assert final.best is not None and all(row.samples for row in report)
    return len(report), [row.median / final.best.median for row in final]


def kernel_tuner(strategy: str | None = None) -> Outcome:
    import cupy
    from kernel_tuner import tune_kernel

    cupy.zeros(1)  # the context is not counted for us either
    arguments = [np.zeros((N, N), np.float32), *inputs(), np.int32(N)]
    options = {"strategy": strategy, "strategy_options": {"max_fevals": TRIALS}} if strategy else {}
    options |= {f"grid_div_{axis}": [f"block_size_{axis}", f"tile_{axis}"] for axis in "xy"}
    options |= {"restrictions": [RESTRICTION], "lang": "cupy", "quiet": True}
    start = time.perf_counter()
    _, facts = tune_kernel("matmul", MATMUL, (N, N), arguments, AXES, **options)
    return time.perf_counter() - start, {name: int(facts["best_config"][name]) for name in AXES}


def triton_matmul(*, through_us: bool) -> Outcome:
    import torch
    import triton

    from benchmarks.triton_matmul import CONFIGS, matmul

    tuned = triton.autotune(CONFIGS, ["n"], cache_results=True)(matmul)
    a, b, c = (torch.rand(N, N, device="cuda", dtype=torch.float16) for _ in range(3))
    torch.cuda.synchronize()
    start = time.perf_counter()
    function = hs.triton(tuned) if through_us else tuned
    function[lambda meta: (N // meta["ROWS"], N // meta["COLUMNS"])](c, a, b, N)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(c, a @ b, rtol=1e-2, atol=0)
    return seconds, str(tuned.best_config)


MATMULS: dict[str, Callable[[], Outcome]] = {
    "hs.bench.tune": partial(trio.run, ours),
    "hs.bench.tune, max_time=3": partial(trio.run, ours, 3),
    "Kernel Tuner": kernel_tuner,
    **{f"Kernel Tuner, {name}": partial(kernel_tuner, name) for name in STRATEGIES},
}
TRITONS: dict[str, Callable[[], Outcome]] = {
    "hs.triton": partial(triton_matmul, through_us=True),
    "Triton, cache_results": partial(triton_matmul, through_us=False),
}


def in_new_process(name: str, caches: str) -> Outcome | None:
    owners = ("HSASTREAM_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")
    env = os.environ | {owner: f"{caches}/{owner}" for owner in owners}
    command = [sys.executable, "-m", "benchmarks.tuning", "--child", name]
    root = Path(__file__).resolve().parents[1]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    if done.returncode:
        print(
            f"{name} is left out, with status {done.returncode}: {done.stderr[-1000:]}", flush=True
        )
        return None
    return json.loads(done.stdout.splitlines()[-1])


def race(names: list[str], folder: str) -> dict[str, Any]:
    choices = {}
    for index, name in enumerate(names):
        if outcome := in_new_process(name, caches := f"{folder}/{index}"):
            choices[name] = outcome[1]
            print(f"{name}: {outcome[0]:.2f} s, for {outcome[1]}", flush=True)
        for _ in range(3 if outcome and "Kernel Tuner" not in name and "max" not in name else 0):
            if again := in_new_process(name, caches):
                print(f"    in a later process: {1e3 * again[0]:.0f} ms", flush=True)
    return choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the contenders whose names hold this")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps((MATMULS | TRITONS)[options.child]()))
        return
    with tempfile.TemporaryDirectory() as folder:
        if choices := race([name for name in MATMULS if options.only in name], f"{folder}/matmul"):
            os.environ["HSASTREAM_CACHE_DIR"] = f"{folder}/matmul/0/HSASTREAM_CACHE_DIR"
            count, ratios = trio.run(judge, list(choices.values()))
            for name, ratio in zip(choices, ratios, strict=False):
                print(f"{name}: {ratio - 1:.1%} slower than the best of {count}", flush=True)
        race([name for name in TRITONS if options.only in name], f"{folder}/triton")


if __name__ == "__main__":
    main()
