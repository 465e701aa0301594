"""A struct that is given as a tuple of its fields."""

import gc

import numpy as np
import pytest

import hsastream as hs
from hsastream.native._launch import unwrap
from tests.kit import ONE, until
from tests.optional import needs

SOURCE = """
struct View { const int* data; short shape[2]; };
struct Job { View in; int* out; float scale; long long bias; bool on; };
union Either { int i; float f; };
enum Mode { OFF, ON };
struct Mixed { char c; Either either; Mode mode; int2 pair; volatile int* outs[2]; };
struct Node { Node* next; void* any; const float4* vectors; int** table; };
extern "C" __global__ void work(Job job) {
    if (job.on && job.in.data)
        *job.out = *job.in.data * job.scale + job.in.shape[0] * job.in.shape[1] + job.bias;
}
extern "C" __global__ void mixed(Mixed m) {
    *m.outs[0] = m.c + m.either.i;
    *m.outs[1] = m.mode + m.pair.x * m.pair.y;
}
extern "C" __global__ void node(Node) {}
struct Moved { int* out; int n; alignas(16) int m; int k; };
extern "C" __global__ void moved(Moved) {}
extern "C" __global__ void either(Either) {}
"""


@pytest.fixture
async def module(kit):
    return await kit.device.compile(SOURCE)


def job(source, out, bias=100):
    return ((source, [2, 3]), out, 2.0, bias, True)


async def launch(form, stream, kernel, value, **options):
    if form == "eager":
        return await stream.launch(kernel, value, **ONE, **options)
    if form == "bound":
        return await stream.launch(kernel.bind(value, **ONE), **options)
    step = kernel.bind(hs.placeholder("job"), **ONE)
    return await stream.launch(stream.device.graph([step, step]).bind(job=value), **options)


@pytest.mark.parametrize("form", ["eager", "bound", "placeholder"])
async def test_its_buffers_are_ordered_and_kept_alive(kit, module, form):
    device, go = kit.device, kit.device.signal(1)
    source, out = await kit.ints(), await kit.ints()
    async with device.open_stream() as one, device.open_stream() as two:
        await kit.store(one, source, 5, after=go)
        future = await launch(form, two, module["work"], job(source, out))
        del source
        gc.collect()
        await device.upload(np.full(1, 9, np.int32))
        assert not future.done()
        go.set(0)
        assert list(await out.download()) == [116]


@pytest.mark.parametrize("form", ["eager", "bound", "placeholder"])
async def test_const_and_unordered_fields_do_not_wait(kit, module, form):
    device, go = kit.device, kit.device.signal(1)
    source, out = await kit.ints(), hs.unordered(await kit.ints())
    assert source.address and out.address  # a launch that hid addresses would now use both
    async with device.open_stream() as one, device.open_stream() as two:
        held = await launch(form, one, module["work"], job(source, out), after=go)
        await (await launch(form, two, module["work"], job(source, out)))
        assert not held.done()
        go.set(0)


async def test_an_output_field_heals_spoiled_bytes(kit, module):
    source, out = await kit.ints(), await kit.ints()
    async with kit.device.open_stream() as stream:
        with pytest.raises(ZeroDivisionError):
            await stream.run(kit.device.external(lambda _: 1 / 0, writes=[out]))
        with pytest.raises(ZeroDivisionError):
            await stream.run(module["work"], job(source, out), **ONE)
        await stream.run(module["work"], job(source, hs.output(out)), **ONE)
    assert list(await out.download()) == [106]


async def test_arrays_vectors_enums_and_unions(kit, module):
    out = await kit.ints(2)
    outs = [out[:1], out[1:]]
    value = (-3, np.int32(10), 1, np.array([4, 5]), outs)
    bound = module["mixed"].bind(value, **ONE)
    graph = kit.device.graph([module["mixed"].bind(hs.placeholder("m"), **ONE)]).bind(m=value)
    assert bound.writes == tuple(outs)
    outs.clear()
    async with kit.device.open_stream() as stream:
        for work in (bound, graph):
            await stream.fill(out, 0)
            await stream.launch(work)
            assert list(await out.download()) == [7, 21]


async def test_it_hides_addresses_only_in_wide_integers_and_tables(kit, module):
    def hides(name, value):
        return unwrap(module[name].bind(value, **ONE)).op.hides

    ints, floats = await kit.ints(), kit.device.empty(4, np.float32)
    assert not hides("work", job(ints, ints, -1))
    assert hides("work", job(ints, ints, 1 << 40))
    assert not hides("node", (None, None, floats, None))
    assert hides("node", (None, floats, None, None))
    assert hides("node", (None, None, None, kit.device.empty(4, np.uint64)))


async def test_a_repeated_value_is_packed_as_it_was_at_first(kit, module):
    """C takes over once a field has been seen to accept a dtype."""
    ints, floats = await kit.ints(), kit.device.empty(4, np.float32)
    for name, value in [
        ("work", job(ints, hs.output(ints), 1 << 40)),
        ("work", job(None, hs.unordered(ints), -1)),
        ("node", (kit.device.empty(1, "V32"), None, floats, None)),
        ("node", (None, floats, None, None)),
        ("node", (None, None, floats, None)),
        ("mixed", (200, np.int32(1), 1, (2, 3), [ints, ints])),
    ]:
        kernel = module.kernel(name, shared=0)
        first, again = (unwrap(kernel.bind(value, **ONE)).op for _ in range(2))
        assert (first.image, first.hides) == (again.image, again.hides)
        assert [kind for _, kind in first.accesses] == [kind for _, kind in again.accesses]


async def test_a_dropped_buffer_is_reused_in_stream_order_through_a_struct(kit, module):
    device, count = kit.device, 4 << 20
    async with device.open_stream() as stream:
        value = await kit.ints(count)
        await until(lambda: device.statistics().pool_used_bytes < 8 * count)
        gate = await kit.hold(stream)
        for _ in range(12):
            out = device.empty(count, np.int32)
            await stream.launch(module["work"], ((value, [1, 1]), out, 1, 0, True), **ONE)
            value = out
        used = device.statistics().pool_used_bytes
        gate.open()
    assert used < 5 * value.nbytes
    assert list(await value[:1].download()) == [12]


async def test_refusals(kit, module):
    ints, floats = await kit.ints(), kit.device.empty(8, np.float32)
    module["work"].bind(job(ints, ints), **ONE)
    for name, value, message in [
        ("work", (*job(ints, ints), 1), "expected 7 fields .* but got 8"),
        ("work", (ints, 1), r"expected 7 fields \(const int\*, int16, .*\), but got 2"),
        ("work", job(floats, ints), r"parameter 1 .* field 1 .* expected a int32 buffer"),
        ("work", job(ints, 4096), r"field 4 \(int\*\): expected a Buffer"),
        ("work", job(ints, np.zeros(1)), "upload it first"),
        ("work", job(ints, ints, 1.5), "field 6 .* expected an integer"),
        ("work", ((ints, 1, 1 << 20), ints, 1, 1, 1), "field 3 .* out of range"),
        ("work", job(ints, hs.placeholder("out")), "whole argument"),
        ("mixed", (0, 1, 0, (0, 0), None, None), "field 2 .* NumPy scalar of 4 bytes"),
        ("node", (floats, None, None, None), "expected a buffer of 32-byte structs"),
        ("node", (None, None, floats[1:], None), "multiple of 16 bytes"),
        ("moved", (ints, 1, 2, 3), "compiler has not told"),
        ("either", (1,), "compiler has not told"),
    ]:
        with pytest.raises(hs.ArgumentError, match=message):
            module[name].bind(value, **ONE)
    async with hs.open_device("cpu") as other:
        with pytest.raises(hs.ArgumentError, match="another device"):
            module["work"].bind(job(ints, other.empty(1, np.int32)), **ONE)


POINTEES = [
    *("__half", "__nv_bfloat16", "__nv_fp8_e4m3", "__nv_fp8_e5m2", "__half2", "float4", "int4"),
    *("float2", "float3", "char", "bool", "Mode", "Pair", "Unknown", "void", "float*"),
]
TYPED = f"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
struct __nv_fp8_e4m3 {{ char bits; }};  // only NVIDIA has their header
struct __nv_fp8_e5m2 {{ char bits; }};
enum Mode {{ OFF, ON }};
struct Pair {{ int i; float f; }};
struct Unknown;
struct Both {{ float* f; int* i; }};
struct Many {{ float* each[100]; }};
struct Typed {{ {"".join(f"{name} const* p{n}; " for n, name in enumerate(POINTEES))} }};
struct Long {{ Many a, b; Both both[50]; }};
extern "C" __global__ void fields(Typed) {{}}
extern "C" __global__ void parameters({", ".join(f"{name} const*" for name in POINTEES)}) {{}}
extern "C" __global__ void lengthy(Long) {{}}
"""


async def test_a_pointer_field_takes_just_what_a_parameter_does(device):
    small = needs("ml_dtypes")
    module = await device.compile(TYPED)
    pair, swapped = [("i", "i4"), ("f", "f4")], [("f", "f4"), ("i", "i4")]
    dtypes = ["f2", small.bfloat16, small.float8_e4m3fn, small.float8_e5m2, "f4", "i4", "i2", "i1"]
    buffers = [device.empty(8, each) for each in (*dtypes, "?", "c8", "u8", pair, swapped)]

    def takes(name, *args):
        try:
            return bool(module[name].bind(*args, **ONE))
        except hs.ArgumentError:
            return False

    taken = {name: [] for name in POINTEES}
    for name in POINTEES:
        for buffer in buffers:
            values = tuple(buffer if each == name else None for each in POINTEES)
            assert takes("fields", values) == takes("parameters", *values), (name, buffer.dtype)
            taken[name] += [buffer.dtype] * takes("fields", values)
    assert all(taken.values())
    assert (taken["__half"], taken["__nv_bfloat16"]) == ([np.float16], [small.bfloat16])
    assert (taken["float4"], taken["Pair"]) == ([np.float32], [np.dtype(pair)])
    floats, ints = buffers[4:6]
    assert takes("lengthy", ([floats] * 200, [floats, ints] * 50))
    assert not takes("lengthy", ([floats] * 300,))


@pytest.mark.parametrize("form", ["eager", "bound", "placeholder"])
async def test_a_field_takes_a_tensor(form):
    torch = needs("torch")
    source, out = (torch.full((1,), value, dtype=torch.int32) for value in (5, 0))
    async with hs.open_device("cpu") as device, device.open_stream() as stream:
        await launch(form, stream, (await device.compile(SOURCE))["work"], job(source, out))
        assert out.item() == 116
