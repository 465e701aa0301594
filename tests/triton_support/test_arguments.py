"""All that Triton's own launcher takes: names, tuples, descriptors, hooks and launch options."""

import os
import sys
from collections import namedtuple

import numpy as np
import pytest

import hsastream as hs
from tests.backends.hsa.harness import python
from tests.conftest import require_cooperation
from tests.triton_support.test_functions import axpy, blocks, put_constant, tl, triton, tuned_axpy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:triton")
QUIET = {"PYTHONWARNINGS": "ignore::UserWarning:triton.knobs"}
Pair = namedtuple("Pair", "source step")
ASSEMBLY = {  # a store, and a move
    "cuda": [("st.global.u32 [$1], 7; mov.u32 $0, 0;", "=r,l"), ("mov.u32 $0, $1;", "=r,r")],
    "hsa": [("global_store_dword $1, $0, off", "=v,v"), ("v_mov_b32 $0, $1", "=v,v")],
}


def gather(out, pair, more):
    tl.store(out, tl.load(pair.source + pair.step) + more[0] * tl.load(more[1][0]))


def put_first(out, VALUES: tl.constexpr):
    tl.store(out, tl.full((), 3, tl.int32) // 2 * VALUES[0] * (2**24 + 1))


def double_tile(source, target, ROWS: tl.constexpr):
    place = [tl.program_id(0) * ROWS, 0]
    target.store(place, 2 * source.load(place))


def assemble(out, value, TEXT: tl.constexpr, RULES: tl.constexpr, PURE: tl.constexpr):
    given = tl.load(value + tl.arange(0, 64))
    result = tl.inline_asm_elementwise(TEXT, RULES, [given], tl.int32, PURE, 1)
    tl.store(out + tl.arange(0, 64), result)


def descriptor(base, box):
    """Its constructor asks for PyTorch's methods, which a buffer lacks."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    made = object.__new__(TensorDescriptor)
    vars(made).update(base=base, shape=base.shape, strides=(base.shape[1], 1), block_shape=box)
    return made


def tuned_tiles():
    def set_boxes(args):
        args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 32]

    configs = [triton.Config({"ROWS": rows}, pre_hook=set_boxes) for rows in (8, 16)]
    return triton.autotune(configs, [])(triton.jit(double_tile))


async def test_any_argument_goes_by_name(device):
    kernel, x = hs.triton(triton.jit(axpy)), await device.upload(np.ones(64, np.float32))
    y = device.zeros(64, np.float32)
    async with device.open_stream() as stream:
        for _ in range(2):
            await stream.launch(kernel, n=64, y=y, x=x, grid=blocks, num_warps=1)
            stream.launch_nowait(kernel, x, y=y, n=64, grid=blocks, num_warps=1)
            await stream.launch(await kernel.bind(device, y=y, x=x, n=64, num_warps=1, grid=1))
        for message, named in {
            "parameter x: it was given two values": {"x": x, "y": y, "n": 64},
            "parameter y: it was given no value": {"n": 64},
            "no parameter or option named z": {"y": y, "n": 64, "z": y},
        }.items():
            with pytest.raises(hs.ArgumentError, match=message):
                await stream.launch(kernel, x, grid=1, **named)
        with pytest.raises(hs.ArgumentError, match="autotuner sets BLOCK"):
            await stream.launch(hs.triton(tuned_axpy()), x, y, 64, BLOCK=64, grid=1)
        with pytest.raises(TypeError, match="'gird'"):
            await stream.launch(await kernel.bind(device, x, y, 64, num_warps=1, grid=1), gird=1)
    assert (await y.download() == 12).all()


async def test_tuples_are_taken_apart(device):
    kernel, x = hs.triton(triton.jit(gather)), await device.upload(np.arange(10, 50, dtype="i4"))
    out = device.zeros(1, np.int32)
    async with device.open_stream() as stream:
        for step, factor in [(1, 3), (2, 3), (3, 5), (1, 5)]:
            await stream.launch(kernel, out, Pair(x, step), (factor, (x[4:],)), grid=1)
            assert await out.download() == 10 + step + factor * 14
    assert (await kernel.bind(device, out, Pair(x, 1), (3, (x,)), grid=1)).writes == (out,)


async def test_constants_that_are_equal_but_not_the_same_have_their_own_variants(device):
    nested, plain = triton.jit(put_first), triton.jit(put_constant)
    out = device.zeros(1, np.float64)
    async with device.open_stream() as stream:
        for value, wanted in [(1, 2**24 + 1), (1.0, 2**24)] * 2:
            await stream.launch(hs.triton(nested, VALUES=(value,)), out, grid=1)
            assert await out.download() == wanted
            await stream.launch(hs.triton(nested), out, (value,), grid=1)
            assert await out.download() == wanted
    keys = [0.0, -0.0, 0, False, (0.0,), (-0.0,), tl.constexpr(0.0), tl.constexpr(-0.0)]
    assert len({id(hs.triton(plain, VALUE=each)) for each in keys * 2}) == len(keys)


async def test_descriptors_take_their_boxes_from_a_hook(device):
    values = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    kernel, x = hs.triton(tuned_tiles()), await device.upload(values)
    async with device.open_stream() as stream:
        for _ in range(3):
            y = device.zeros((32, 32), np.float32)
            args = descriptor(x, [1, 1]), descriptor(y, [1, 1])
            await stream.launch(kernel, *args, grid=lambda meta: 32 // meta["ROWS"])
            np.testing.assert_array_equal(await y.download(), 2 * values)
    assert (await kernel.bind(device, *args, grid=1)).writes == (y,)


async def test_a_hook_and_a_heuristic_beneath_it_run_once_for_each_launch(device):
    seen, out = [], device.zeros(4, np.int32)
    inner = triton.heuristics({"VALUE": lambda args: seen.append("heuristic") or args["num_warps"]})
    config = triton.Config({}, num_warps=2, pre_hook=lambda args: seen.append(args["offset"]))
    kernel = hs.triton(triton.autotune([config], [])(inner(triton.jit(put_constant))))
    async with device.open_stream() as stream:
        for offset in (2, 3, 1):
            await stream.launch(kernel, out, offset, grid=1)
    assert seen == [2, "heuristic", 3, "heuristic", 1, "heuristic"]
    assert (await out.download()).tolist() == [0, 2, 2, 2]


async def test_only_assembly_that_cannot_store_is_tuned(device):
    configs = [triton.Config({}, num_warps=1, num_stages=count) for count in (1, 2)]
    kernel = hs.triton(triton.autotune(configs, ["TEXT", "PURE"])(triton.jit(assemble)))
    store, move = ASSEMBLY[device.backend]
    out, ones = device.zeros(64, np.int32), await device.upload(np.ones(64, np.int32))
    addresses = await device.upload(np.full(64, out.address))
    for args in [(addresses, *store, False), (addresses, *store, True), (ones, *move, False)]:
        with pytest.raises(hs.ArgumentError, match="trial runs would change your data"):
            await kernel.bind(device, out, *args, grid=1)
    async with device.open_stream() as stream:
        await stream.launch(kernel, out, ones, *move, True, grid=1)
    assert (await out.download() == 1).all()


@pytest.mark.parametrize("option", [{"launch_cooperative_grid": True}, {"num_ctas": 2}])
async def test_a_grid_counts_programs_however_they_are_launched(device, option):
    if "launch_cooperative_grid" in option:
        require_cooperation(device)
    kernel, y = hs.triton(triton.jit(axpy), BLOCK=256, **option), device.zeros(1024, np.float32)
    async with device.open_stream() as stream:
        if "num_ctas" in option and (device.backend == "hsa" or int(device.arch[3:]) < 90):
            with pytest.raises(hs.CompileError, match="num_ctas"):
                await stream.launch(kernel, None, y, 1024, grid=3)
            return
        for _ in range(2):
            await stream.launch(kernel, None, y, 1024, grid=3)
        if "num_ctas" not in option:
            with pytest.raises(hs.GeometryError, match="cooperative"):
                await stream.launch(kernel, None, y, 1024, grid=2**20)
    assert (await y.download()).tolist() == [2] * 768 + [0] * 256


async def tune_without_torch(backend):
    kernel = hs.triton(tuned_axpy())
    imported = "torch" in sys.modules
    async with hs.open_device(backend) as device, device.open_stream() as stream:
        y = device.zeros(64, np.float32)
        await stream.launch(kernel, None, y, 64, grid=blocks)
        assert (await y.download() == 1).all()
    assert ("torch" in sys.modules) == imported


def test_no_compiler_thread_imports_torch(backend):
    python(
        f"import trio, {__name__} as t; trio.run(t.tune_without_torch, {backend!r})",
        env=os.environ | QUIET,
    )
