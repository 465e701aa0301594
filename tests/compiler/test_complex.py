"""Thrust's and CuPy's complex<T> gives NumPy's answers on every backend."""

import numpy as np
import pytest

FUNCTIONS = "abs exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
EXPECTED = {
    **{f"{name}(z)": getattr(np, name) for name in FUNCTIONS.split()},
    "arg(z) + norm(z) * conj(z)": lambda z: np.angle(z) + abs(z) ** 2 * z.conj(),
    "(2 - z) * z / Z(1, 3) + 0.5": lambda z: (2 - z) * z / (1 + 3j) + 0.5,
    "z * 1e30f / (Z(3, 1) * 1e30f)": lambda z: z / (3 + 1j),
    "(Z(z) *= z) -= 1": lambda z: z * z - 1,
    "pow(z, 3) + pow(2.0f, z)": lambda z: z**3 + 2**z,
    "thrust::polar(z.real(), imag(z))": lambda z: z.real * np.exp(1j * z.imag),
    "z == 0 ? complex<double>(1) : complex<double>(-z)": lambda z: np.where(z == 0, 1, -z),
}
SOURCE = """
#include <cupy/complex.cuh>
#include <thrust/complex.h>
typedef complex<T> Z;
static_assert(sizeof(Z) == 2 * sizeof(T) && alignof(Z) == sizeof(Z));
extern "C" __global__ void k(const T *in, T *out) {
    __shared__ thrust::complex<T> staged[32];
    const Z z = staged[threadIdx.x] = ((const Z *)in)[threadIdx.x];
    Z *next = (Z *)out + threadIdx.x;
"""
SOURCE += "".join(f"*next = {text}; next += blockDim.x;\n" for text in EXPECTED) + "}"


@pytest.mark.parametrize(("name", "real"), [("float", np.float32), ("double", np.float64)])
async def test_operators_and_functions(device, name, real):
    values = [0, 0.3 + 0.4j, -2 + 0.5j, 1.5 - 3j, -0.25 - 2j, -4, 3]
    z = np.array(values, np.result_type(real, np.complex64))
    module = await device.compile(SOURCE, [f"-DT={name}"])
    given = device.zeros(2 * z.size, real, memory="host")
    out = device.zeros(2 * z.size * len(EXPECTED), real, memory="host")
    np.asarray(given)[:] = z.view(real)
    async with device.open_stream() as stream:
        await stream.run(module["k"], given, out, grid=1, block=z.size)
    rows = np.asarray(out).view(z.dtype).reshape(-1, z.size)
    close = 50 * np.finfo(real).eps
    for (text, function), row in zip(EXPECTED.items(), rows, strict=True):
        start = text.startswith("log")  # which has no finite value at 0
        np.testing.assert_allclose(row[start:], function(z[start:]), close, close, err_msg=text)
