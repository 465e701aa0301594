"""Kernels from Triton, on the GPU backends."""

import os
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import hsastream as hs
from hsastream.abi.packet import PACKET_BYTES
from hsastream.engine.history import WRITES
from hsastream.native._launch import unwrap

if os.environ.get("CI") != "true":
    pytest.importorskip("triton", reason="Triton is not installed")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:triton")
SIGNATURE = {"x": "*fp32", "out": "*fp32", "scale": "fp32", "cols": "i32", "BLOCK": "constexpr"}


@triton.jit
def row_sums(x, out, scale, cols, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * cols + column, column < cols, other=0.0)
    tl.store(out + row, scale * tl.sum(values, 0))


@triton.jit
def show(value):
    tl.device_print("value", value)


@triton.jit
def matmul(a, b, out, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), out.dtype.element_ty)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def attention(q, k, v, out, scale, length, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Causal, with a running softmax, for one tile of one head's queries."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + rows * WIDTH, rows < length, 0)
    largest, weight = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        others = start + tl.arange(0, TILE)
        places, present = head + others[:, None] * WIDTH, others[:, None] < length
        scores = scale * tl.dot(queries, tl.trans(tl.load(k + places, present, 0)))
        scores = tl.where(others[None, :] <= rows, scores, -float("inf"))
        now = tl.maximum(largest, tl.max(scores, 1))
        shares, kept = tl.exp(scores - now[:, None]), tl.exp(largest - now)
        values = tl.load(v + places, present, 0)
        total = tl.dot(shares.to(tl.float16), values, total * kept[:, None])
        largest, weight = now, weight * kept + tl.sum(shares, 1)
    tl.store(out + head + rows * WIDTH, total / weight[:, None], rows < length)


def build(device, function=row_sums, signature=SIGNATURE, attrs=None, **constants):
    if device.backend == "hsa":
        target = GPUTarget("hip", device.arch.partition(":")[0], device.limits.warp_size)
    else:
        target = GPUTarget("cuda", int(device.arch.removeprefix("sm_")), 32)
    signature = signature | dict.fromkeys(constants, "constexpr")
    constants |= {"BLOCK": 512} if "BLOCK" in signature else {}
    return triton.compile(ASTSource(function, signature, constants, attrs), target=target)


async def check_sums(device, kernel):
    rows = np.random.default_rng(0).integers(0, 100, (5, 400)).astype(np.float32)
    x, out = await device.upload(rows), device.zeros(5, np.float32)
    async with device.open_stream() as stream:
        for scale in (1, 2.0):
            await stream.launch(kernel, x, out, scale, 400, grid=5)
            assert np.array_equal(await out.download(), scale * rows.sum(1))
        with pytest.raises(hs.ArgumentError, match="float32"):
            await stream.launch(kernel, x.view(np.int32), out, 1.0, 400, grid=5)
        with pytest.raises(hs.GeometryError, match="requires block"):
            await stream.launch(kernel, x, out, 1.0, 400, grid=5, block=32)


async def test_a_compiled_kernel_needs_only_its_declared_arguments(device):
    compiled = build(device)
    assert compiled.metadata.shared
    await check_sums(device, (await device.load(compiled))["row_sums"])


async def test_readers_of_one_input_are_independent_and_a_sweep_leaves_it_alone(device):
    kernels = [(await device.load(build(device)))["row_sums"] for _ in range(2)]
    x = await device.upload(np.ones(400, np.float32))

    def case(index):
        return kernels[index].bind(x, device.empty(1, np.float32), 1, 400, grid=1)

    assert device.graph([case(0), case(1)]).dependencies == [(), ()]
    report = await hs.bench.sweep(
        device, case, axes={"index": [0]}, check=lambda *outputs: True, max_time=0.01
    )
    assert report.rows[0].error is None
    assert (await x.download() == 1).all()


async def test_a_file_needs_its_metadata_and_says_so(device, tmp_path):
    compiled, path = build(device), tmp_path / "row sums"
    path.write_bytes(compiled.asm.get("hsaco") or compiled.asm["cubin"])
    module, signature = await device.load(path), "float*, float*, float, int"
    with pytest.raises(hs.LoadError, match=r"4 parameters.*block=.*shared="):
        module.kernel("row_sums", signature=signature)
    with pytest.raises(hs.ArgumentError, match="Triton"):
        module["row_sums"].bind(None, None, np.float32(1), np.int32(1), grid=1, block=1)
    block, shared = compiled.metadata.num_warps * device.limits.warp_size, compiled.metadata.shared
    await check_sums(
        device, module.kernel("row_sums", signature=signature, block=block, shared=shared)
    )


async def test_what_the_kernel_was_specialised_for_is_checked(device):
    hint = [["tt.divisibility", 16]]
    kernel = (await device.load(build(device, attrs={(0,): hint, (3,): hint})))["row_sums"]
    await check_sums(device, kernel)
    x = device.zeros(1000, np.float32)
    for args in [(x[1:], x, 1.0, 400), (x, x, 1.0, 401)]:
        with pytest.raises(hs.ArgumentError, match="multiples of 16"):
            kernel.bind(*args, grid=1)


async def test_scratch_memory_is_supplied_for_each_program(device):
    compiled = build(device)
    fields = compiled.metadata._asdict() | {"global_scratch_size": 128}
    compiled.metadata = SimpleNamespace(**fields)
    kernel = (await device.load(compiled))["row_sums"]
    bound = kernel.bind(None, None, 1.0, 0, grid=(3, 2))
    op = unwrap(bound).op
    [scratch] = [span for span, kind in op.accesses if kind & WRITES]
    assert (scratch.nbytes, op.image[PACKET_BYTES:][24:32]) == (
        6 * 128,
        scratch.address.to_bytes(8, "little"),
    )
    await check_sums(device, kernel)


async def load_with_matrix_cores(device, compiled, factor="fp16"):
    """CDNA has matrix instructions for every type. RDNA has them from gfx11, but not for fp32."""
    if re.match("gfx9(0[8a]|[45])", device.arch):
        assert "v_mfma" in compiled.asm["amdgcn"]
    elif re.match("gfx1[12]", device.arch) and factor != "fp32":
        assert "v_wmma" in compiled.asm["amdgcn"]
    return (await device.load(compiled))[compiled.metadata.name]


@pytest.mark.parametrize(
    ("factor", "result", "tile"),
    [("fp16", "fp32", 64), ("fp16", "fp32", 16), ("fp32", "fp32", 32), ("i8", "i32", 32)],
)
async def test_a_matmul(device, factor, result, tile):
    dtypes = {"fp16": np.float16, "fp32": np.float32, "i8": np.int8, "i32": np.int32}
    signature = {"a": f"*{factor}", "b": f"*{factor}", "out": f"*{result}"}
    compiled = build(device, matmul, signature | dict.fromkeys("mnk", "i32"), TILE=tile)
    kernel, (m, n, k) = await load_with_matrix_cores(device, compiled, factor), (70, 90, 100)
    a, b = map(partial(np.random.default_rng(0).integers, -9, 10), [(m, k), (k, n)])
    factors = [await device.upload(each.astype(dtypes[factor])) for each in (a, b)]
    out = device.zeros((m, n), dtypes[result])
    assert kernel.bind(*factors, out, m, n, k, grid=1).writes == (out,)
    async with device.open_stream() as stream:
        await stream.run(kernel, *factors, out, m, n, k, grid=(-(-m // tile), -(-n // tile)))
    np.testing.assert_array_equal(await out.download(), a @ b)


async def test_fused_attention(device):
    heads, length, width, tile = 2, 150, 64, 64
    signature = dict.fromkeys("qkv", "*fp16") | {"out": "*fp32", "scale": "fp32", "length": "i32"}
    compiled = build(device, attention, signature, TILE=tile, WIDTH=width)
    kernel = await load_with_matrix_cores(device, compiled)
    inputs = np.random.default_rng(0).normal(size=(3, heads, length, width)).astype(np.float16)
    buffers = [await device.upload(each) for each in inputs]
    out = device.zeros(inputs[0].shape, np.float32)
    assert kernel.bind(*buffers, out, 0.125, length, grid=1).writes == (out,)
    async with device.open_stream() as stream:
        await stream.run(kernel, *buffers, out, 0.125, length, grid=(-(-length // tile), heads))
    q, k, v = inputs.astype(np.float64)
    shares = np.tril(np.exp(0.125 * q @ k.transpose(0, 2, 1)))
    expected = shares / shares.sum(2, keepdims=True) @ v
    np.testing.assert_allclose(await out.download(), expected, atol=2e-3)


async def test_device_print_reaches_the_hook(device):
    module, messages = await device.load(build(device, show, {"value": "i32"})), []
    async with device.open_stream(on_print=messages.append) as stream:
        await stream.run(module["show"], 42, grid=1)
    assert messages
    assert all(message.text.endswith("42\n") for message in messages)
