"""Runs every gfx90a and gfx942 kernel of a folder of binaries that were built elsewhere."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.backends.hsa.init_kernels import InitKernelRunner
from hsastream.native._launch import unwrap
from tests import toolchain, vgpu
from tests.backends.hsa.harness import python
from tests.backends.hsa.running import run


class Trial:
    """One file on one device."""

    def __init__(self, device, module, name: str, ran: set[str]) -> None:
        self.device, self.module, self.name, self._ran = device, module, name, ran

    async def __call__(self, name: str, signature: str | None, *args, **options) -> list:
        """Returns what each array argument holds afterwards, then the lines printed, if any."""
        declared = options.pop("declared", {})
        kernel = self.module.kernel(name, signature=signature, **declared)
        args = [await self.device.upload(a) if isinstance(a, np.ndarray) else a for a in args]
        lines = await run(self.device, kernel, *args, **options)
        self._ran.add(kernel.info.name)
        arrays = [(await arg.download()).tolist() for arg in args if isinstance(arg, hs.Buffer)]
        return [*arrays, *lines]


def zeros(count: int, dtype=np.int32) -> np.ndarray:
    return np.zeros(count, dtype)


def counting(count: int, dtype=np.int32) -> np.ndarray:
    return np.arange(count, dtype=dtype)


async def asm_store(call):
    assert await call("store_value", "int*, int", zeros(2), 9) == [[9, 0]]


async def c_init_fini(call):
    assert await call("read_state", "int*", zeros(1)) == [[1]]
    loaded = unwrap(call.module).code.program
    (fini,) = loaded._finalisers
    await trio.to_thread.run_sync(loaded._init_runner.run, fini)
    assert await call("read_state", "int*", zeros(1)) == [[2]]


async def cl_printf(call):
    assert await call("report", None, 3, 0.5, 1 << 40) == [
        f"id 0: x=3 f=0.500000 big={1 << 40}\n",
        "vec=3,1,2,3 s=text\tc=A\n",
    ]
    grid = hs.exactly(2, offset=1)
    assert await call("quiet", None, counting(4) + 1, grid=grid, block=2) == [[1, 0, 0, 4]]


async def hip_args(call):
    assert await call("no_args", None) == await call("no_args_but_hidden", None) == []
    assert await call("no_hidden", "int*, int", zeros(3), 4, block=2) == [[4, 4, 0]]
    padded = np.array((2, 0.5, 300), np.dtype("i1, f8, i2", align=True))[()]
    signature = "char, Padded, short, double*"
    assert await call("by_value", signature, 1, padded, -4, zeros(2, float), grid=2) == [
        [299.5] * 2
    ]
    wide = np.array((counting(16) + 1,), [("v", np.int32, 16)])[()]
    assert await call("over_aligned", None, zeros(1), wide) == [[5]]
    for flag, expected in ((True, 1.5), (False, 200)):
        values = np.bool_(flag), np.float16(1.5), np.uint8(200)
        assert await call("small_scalars", None, zeros(1, np.float32), *values) == [[expected]]
    assert await call("bounded", None, zeros(257), grid=2, block=128) == [[1] * 256 + [0]]
    assert await call("fill<long>", None, zeros(2, np.int64), -1 << 40, grid=2) == [[-1 << 40] * 2]


async def hip_assert_malloc(call):
    assert await call("check", "int", 1) == []
    assert "x > 0" in "".join(await call("check", "int", 0, fault="x > 0"))
    for size in (24, 10_000):
        (blocks,) = await call(
            "allocate", "void*, unsigned long", zeros(4, np.uint64), size, block=4
        )
        assert min(blocks) and np.diff(sorted(blocks)).min() >= size


async def hip_fatbin(call):
    for name in ("first", "second"):
        assert await call(name, None, counting(5), grid=2, block=2) == [[1, 2, 3, 4, 4]]


async def hip_memory(call):
    assert await call("use_globals", None, zeros(1, np.float32)) == [[8]]
    assert (await call.module.variable("counter", np.int32).download()).tolist() == [8]
    values = counting(10, np.float32)
    assert await call("dynamic_lds", None, values, block=10, shared=40) == [values[::-1].tolist()]
    mixed = await call("mixed_lds", None, values + 50, block=10, shared=40)
    assert mixed == [[50 + (i + 1) % 10 for i in range(10)]]
    assert await call("fixed_private", "int*, int", counting(100), 77) == [[77, *range(1, 100)]]
    assert await call("recursive", "int*, int", zeros(1), 10) == [[55]]


async def hip_printf(call):
    lines = await call("say", "int, double", -3, 0.25, block=2)
    assert sorted(lines) == [f"lane {i}: x=-3 y=0.25 s=hi    |\n" for i in range(2)]
    text = np.frombuffer(b"v=%ld\n\0", np.int8)
    assert (await call("say_runtime_format", "const char*, long", text, -5))[1:] == ["v=-5\n"]
    assert await call("silent", None, counting(3) + 1, grid=2) == [[0, 0, 3]]


async def hip_saxpy(call):
    x, signature = counting(100, np.float32), "float, const float*, float*, unsigned"
    _, y = await call("saxpy", signature, 2, x, x, 99, grid=hs.cover(99), block=64)
    assert y == [*range(0, 297, 3), 99]


async def hiprtc_scale(call):
    scaled = await call(
        "scale", "double*, double, int", counting(50, float), 3, 50, grid=2, block=8
    )
    assert scaled == [list(range(0, 150, 3))]
    assert sorted(await call("greet", "int", 8, block=2)) == [f"thread {i} got 8\n" for i in (0, 1)]


async def ir_implicit(call):
    """Each stores its first 8 bytes: the offset in x, or from version 5 two group counts."""
    grid, expected = hs.exactly(1, offset=77), 77
    if ".v5." in call.name:
        grid, expected = (3, 2), 2 << 32 | 3
    for name in ("implicit32", "implicit48"):
        assert await call(name, "long*, int", zeros(1, np.int64), 0, grid=grid) == [[expected]]


async def libc_rpc(call):
    assert "".join(await call("rpc_hello", "int, double", 4, 0.5)) == "x=4 y=0.500000 s=ok\ndone\n"


async def omp_loops(call):
    async def region(function, signature, *args, **clauses):
        (name,) = (name for name in call.module if f"_{function}_l" in name)
        return await call(name, signature, *args, grid=hs.teams(**clauses), block=None)

    x = counting(900, np.float32)
    y, _ = await region("axpy", "int, float*, float, float*", 900, x, 2, x, trip_count=900)
    assert y == list(range(0, 2700, 3))
    arguments = 900, zeros(1, float), counting(900, float)
    total, _ = await region("total", "int, double*, double*", *arguments, trip_count=900)
    assert total == [sum(range(900))]
    rows = await region("rows", "int, int*", 6, zeros(36), trip_count=6)
    assert rows == [[r + c for r in range(6) for c in range(6)]]
    helper = await call.device.load(Path(sys.argv[1], "prepare").read_bytes())
    (prepare,) = (await helper.variable("address", np.uint64).download()).tolist()
    staged = await region("staged", "unsigned long, int*, int", prepare, zeros(99), 99)
    assert staged == [list(range(30, 129))]


# What `staged` calls through its pointer.
PREPARE = """
static void prepare(int *m) { *m = 30; }
[[gnu::visibility("protected")]] void (*address)(int *) = prepare;
"""


def triton_options(call, grid: int) -> tuple[str, dict]:
    facts = json.loads(toolchain.corpus(call.name.replace(".hsaco", ".json")))
    declared = {"block": facts["num_warps"] * facts["warp_size"], "shared": facts["shared"]}
    options = {"declared": declared, "grid": grid, "block": None}
    return ", ".join(facts["signature"].values()), options


async def triton_add(call):
    x, (signature, options) = counting(1500, np.float32), triton_options(call, 2)
    *_, out = await call("add", signature, x, x + 1, 0 * x, 1499, **options)
    assert out == [*range(1, 2998, 2), 0]


async def triton_softmax(call):
    x = np.random.default_rng(0).standard_normal((3, 700), np.float32)
    signature, options = triton_options(call, 2)
    _, out = await call("softmax", signature, x, 0 * x, 3, 700, **options)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def kernels_for(arch: str) -> dict[str, set[str]]:
    """By file. The folder's own record says, so a kernel that we fail to see still counts."""

    def walk(node) -> set[str]:
        if isinstance(node, dict) and "kernels" in node and "e_flags" in node:
            return set(node["kernels"]) if node["e_flags"] & 0xFF == MACHINES[arch] else set()
        children = node.values() if isinstance(node, dict) else node
        return set().union(*map(walk, children)) if isinstance(node, dict | list) else set()

    records = json.loads(toolchain.corpus("expected.json"))
    return {name: found for name, record in records.items() if (found := walk(record))}


MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C}


async def run_all(arch: str) -> None:
    """Leaves a list of the kernels that ran, by file."""
    ran: dict[str, set[str]] = {}
    run_alone = InitKernelRunner.run

    def record(self, entry, *args) -> None:
        run_alone(self, entry, *args)
        ran[name].add(entry.info.name)

    InitKernelRunner.run = record
    async with hs.open_device("hsa") as device:
        modules = []
        for name in kernels_for(arch):
            ran[name] = set()
            modules.append(await device.load(toolchain.corpus(name)))
            if check := globals().get(name.partition(".")[0]):
                await check(Trial(device, modules[-1], name, ran[name]))
        InitKernelRunner.run = run_alone
    Path(sys.argv[1], "ran").write_text(json.dumps({k: sorted(v) for k, v in ran.items()}))


@pytest.mark.parametrize("arch", MACHINES)
def test_every_kernel_runs_and_none_is_left_out(arch, rocm, tmp_path):
    expected = kernels_for(arch)
    (tmp_path / "prepare").write_bytes(toolchain.freestanding(PREPARE))
    program = f"import trio, {__name__} as tests; trio.run(tests.run_all, {arch!r})"
    python(program, tmp_path, env=vgpu.environment(arch=arch))
    ran = json.loads((tmp_path / "ran").read_text())
    assert expected and {name: set(kernels) for name, kernels in ran.items()} == expected
