"""Promise 1: everything is checked before anything is queued."""

import numpy as np
import pytest

import hsastream as hs
from hsastream.native._launch import unwrap
from tests.kit import ONE

TYPES = r"""
struct Padded { char tag; double value; short count; };
enum class Mode : short { Off, On = 7 };
extern "C" __global__ void scalars(double* out, signed char a, unsigned short b, long long c,
                                   unsigned long long d, float e, double f, bool g, Mode h) {
    out[0] = a; out[1] = b; out[2] = (double)c; out[3] = (double)d;
    out[4] = e; out[5] = f; out[6] = g; out[7] = (short)h;
}
extern "C" __global__ void by_value(char c, Padded p, int2 v, double* out) {
    *out = c + p.tag + p.value + p.count + v.x * v.y;
}
extern "C" __global__ void structs(const Padded* in, double* out) { *out = in[1].value; }
extern "C" __global__ void vectors(float4* v) { v->x += v->w; }
extern "C" __global__ void optional(const void* p, int* out) { *out = p ? 1 : 2; }
extern "C" __global__ void __launch_bounds__(64) sizes(unsigned* out) {
    if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
    out[0] = gridDim.x; out[1] = gridDim.y; out[2] = gridDim.z;
    out[3] = blockDim.x; out[4] = blockDim.y; out[5] = blockDim.z;
}
"""
PADDED = np.dtype([("tag", "i1"), ("value", "f8"), ("count", "i2")], align=True)


@pytest.fixture
async def typed(device):
    return await device.compile(TYPES)


@pytest.mark.parametrize("warm", [False, True], ids=["first", "repeated"])
async def test_bad_arguments_queue_nothing(kit, warm):
    device, saxpy = kit.device, kit["saxpy"]
    x, y = [await device.upload(np.ones(4, np.float32)) for _ in range(2)]
    cases = [
        ((2.0, x, y, 2**31), r"parameter 4 \(int n\).*out of range for int32"),
        ((2.0, x, y, 1.5), r"parameter 4 \(int n\).*expected an integer"),
        ((2.0, x, y), r"takes 4 arguments, but got 3: parameter 4 \(int n\)"),
        ((2.0, x, y, 4, 5), "takes 4 arguments, but got 5"),
        ((1e39, x, y, 4), r"parameter 1 \(float a\).*out of range"),
        ((10**400, x, y, 4), "out of range"),
        (("2", x, y, 4), "expected a real number"),
        ((np.array(2.0), x, y, 4), "NumPy array"),
        ((x, x, y, 4), "expected a real number"),
        ((2.0, device.empty(4, np.float64), y, 4), "expected a float32 buffer.*a float64 buffer"),
        ((2.0, np.ones(4, np.float32), y, 4), "upload"),
        ((2.0, x.address, y, 4), "expected a Buffer"),
    ]
    async with device.open_stream() as stream:
        if warm:
            await stream.run(saxpy, 0.0, x, y, 4, grid=1, block=4)
        for args, message in cases:
            with pytest.raises(hs.ArgumentError, match=message):
                await stream.launch(saxpy, *args, grid=1, block=4)
            assert stream.statistics() == hs.StreamStatistics(in_flight=0, backlog=0)
        await stream.run(saxpy, 2, x, y, np.int64(4), grid=1, block=4)
    assert list(await y.download()) == [3] * 4


async def test_numbers_become_the_parameters_type(device, typed):
    values = [-128, 65535, -(2**53), 2**63, 2.0, 0.1, True, 7]
    async with device.open_stream() as stream:
        out = device.zeros(8, np.float64)
        for _ in range(2):
            await stream.run(typed["scalars"], out, *values, **ONE)
            assert list(await out.download()) == values
        for index, bad in [(0, 128), (1, -1), (3, 2**64), (6, 2), (7, 1.0)]:
            wrong = [*values[:index], bad, *values[index + 1 :]]
            with pytest.raises(hs.ArgumentError, match=f"parameter {index + 2} "):
                await stream.launch(typed["scalars"], out, *wrong, **ONE)


async def test_structs_and_vectors(device, typed):
    items = np.array([(1, 2.5, 3), (4, 5.5, 6)], PADDED)
    out, floats = device.zeros(1, np.float64), await device.upload(np.arange(8, dtype="f4"))
    async with device.open_stream() as stream:
        await stream.run(typed["by_value"], 10, items[0], (4, 5), out, **ONE)
        assert await out.download() == [36.5]
        await stream.run(typed["structs"], await device.upload(items), out, **ONE)
        assert await out.download() == [5.5]
        await stream.run(typed["vectors"], floats[4:], **ONE)
        assert (await floats.download())[4] == 11

        packed = np.zeros(2, [(name, PADDED[name]) for name in PADDED.names])
        with pytest.raises(hs.ArgumentError, match="24 bytes, but got 11"):
            await stream.launch(typed["by_value"], 10, packed[0], (4, 5), out, **ONE)
        with pytest.raises(hs.ArgumentError, match="24-byte structs"):
            await stream.launch(typed["structs"], await device.upload(packed), out, **ONE)
        with pytest.raises(hs.ArgumentError, match="multiple of 16 bytes"):
            await stream.launch(typed["vectors"], floats[1:], **ONE)


async def test_none_is_a_null_pointer(device, typed):
    out = device.zeros(2, np.int32)
    async with device.open_stream() as stream:
        await stream.launch(typed["optional"], device.empty(1, np.float16), out[:1], **ONE)
        await stream.launch(typed["optional"], None, out[1:], **ONE)
    assert list(await out.download()) == [1, 2]


async def test_a_binary_without_types_takes_numpy_scalars_or_a_signature(device):
    source = 'extern "C" __global__ void put(int* out, int value) { *out = value; }'
    module = await device.load(unwrap(device).engine.backend.compiler.compile(source, ()).code)
    out = device.zeros(2, np.int32)
    async with device.open_stream() as stream:
        with pytest.raises(hs.ArgumentError, match=r"NumPy scalar.*signature="):
            await stream.launch(module["put"], out, 1, **ONE)
        with pytest.raises(hs.ArgumentError, match="expected 4 bytes"):
            await stream.launch(module["put"], out, np.int64(1), **ONE)
        await stream.launch(module["put"], out[:1], np.int32(5), **ONE)
        await stream.launch(module.kernel("put", signature="int* out, int"), out[1:], 6, **ONE)
    assert list(await out.download()) == [5, 6]
    with pytest.raises(hs.LoadError, match=r"8 bytes.*4"):
        module.kernel("put", signature="int*, double")


async def test_a_buffer_or_kernel_of_another_device_is_refused(kit):
    async with hs.open_device("cpu") as other, other.open_stream() as foreign:
        async with kit.device.open_stream() as stream:
            with pytest.raises(hs.ArgumentError, match="another device"):
                await kit.store(stream, other.empty(1, np.int32), 1)
            await stream.run(kit["nothing"], **ONE)
        with pytest.raises(hs.ArgumentError, match="another device"):
            await foreign.launch(kit["nothing"], **ONE)


async def test_misused_options_are_refused(kit):
    nothing = kit["nothing"]
    async with kit.device.open_stream() as stream:
        await stream.run(nothing, **ONE, after=None, uses=kit.device.empty((), np.int32))
        for options in ({"after": [1]}, {"signal": 1}, {"uses": np.ones(3)}, {"after": np.ones(3)}):
            with pytest.raises(hs.ArgumentError, match=next(iter(options))):
                await stream.launch(nothing, **ONE, **options)
        with pytest.raises(hs.ArgumentError, match="expected a kernel"):
            await stream.launch("nothing", **ONE)
        with pytest.raises(hs.ArgumentError, match="already has"):
            await stream.launch(nothing.bind(**ONE), grid=2)


async def test_the_kernel_sees_the_launchs_geometry(device, backend):
    versions = [["-mcode-object-version=4"], ["-mcode-object-version=5"]]
    cases = [
        ({"grid": (5, 3, 2), "block": (4, 2, 3)}, [5, 3, 2, 4, 2, 3]),
        ({"grid": [2, 2], "block": 8}, [2, 2, 1, 8, 1, 1]),
        ({"grid": hs.cover(129)}, [3, 1, 1, 64, 1, 1]),
        ({"grid": hs.cover((17, 8))}, [3, 1, 1, 8, 8, 1]),
        ({"grid": hs.exactly(96), "block": 32}, [3, 1, 1, 32, 1, 1]),
    ]
    for options in versions if backend == "hsa" else [[]]:
        sizes, out = (await device.compile(TYPES, options))["sizes"], device.zeros(6, np.uint32)
        async with device.open_stream() as stream:
            for geometry, expected in cases:
                await stream.launch(sizes, out, **geometry)
                assert list(await out.download()) == expected


async def test_bad_geometry_is_refused(device, typed):
    out, limits = device.zeros(6, np.uint32), device.limits
    cases = [
        ({}, "needs grid="),
        ({"grid": 4}, "needs block="),
        ({"grid": -1, "block": 1}, "grid must be"),
        ({"grid": 1.5, "block": 1}, "grid must be"),
        ({"grid": (1, 1, 1, 1), "block": 1}, "1 to 3"),
        ({"grid": 1, "block": 0}, "block must be"),
        ({"grid": 1, "block": (16, 8)}, "128 work-items.*at most 64"),
        ({"grid": 1, "block": 1, "shared": limits.shared_bytes + 1}, str(limits.shared_bytes)),
        ({"grid": 1, "block": 1, "shared": -1}, "count of bytes"),
        ({"grid": 2**32, "block": 64}, "limit is"),
    ]
    async with device.open_stream() as stream:
        for geometry, message in cases:
            with pytest.raises(hs.GeometryError, match=message):
                await stream.launch(typed["sizes"], out, **geometry)
        await stream.run(typed["sizes"], out, **ONE)


async def test_the_largest_grid(kit, backend):
    if backend == "cuda":
        assert kit["nothing"].bind(grid=2**24 + 1, block=256)
        return
    with pytest.raises(hs.GeometryError, match=f"{(2**24 + 1) * 256}.*{2**32 - 1}"):
        kit["nothing"].bind(grid=2**24 + 1, block=256)


async def test_an_empty_grid_runs_nothing_and_resolves_in_order(kit):
    out = await kit.ints()
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        empty = [
            await stream.launch(kit["store"], out, 1, 1, grid=grid, block=1)
            for grid in (0, 0, (3, 0), hs.cover(0))
        ]
        await gate.reached()
        assert not any(future.done() for future in empty)
        gate.open()
        await empty[-1]
    assert await out.download() == [0]
