"""The kernels of the direct call's tests."""

import hsastream as hs

SOURCE = r"""
#include <hsastream/rpc.h>
struct Pair { const int* from; int* to; int plus; };
__device__ int calls;

__global__ void add(const int* x, int* y, int plus, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = (x ? x[i] : 0) + plus;
}
__global__ void scale(const float* x, float* y, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = factor * x[i];
}
__global__ void pair(Pair p) { p.to[threadIdx.x] = p.from[threadIdx.x] + p.plus; }
__global__ void gather(const int* x, int step, int* y) { y[threadIdx.x] = x[threadIdx.x * step]; }
__global__ void count(int* y) { *y = ++calls; assert(*y > 0); }
__global__ void say(const int* x) { if (!x || *x) printf("x is %d\n", x ? *x : -1); }
__global__ void insist(int* x) { calls += 0 * *x; assert(*x); }
__global__ void ask(int* x) { *x = hs_call(1); }
__global__ void race(int* x) { *x = threadIdx.x; }
__global__ void hold(volatile int* x) { x[1] = 1; while (!x[0]) {} }
template <int N> __global__ void put(int* y) { *y = N + MORE; }
"""
KERNELS = hs.jit(SOURCE, ["-DMORE=10"], instances=["put<3>"])
ONE = {"grid": 1, "block": 1}
add, scale = KERNELS["add"], KERNELS["scale"]
