#include <cstdio>
#include <hsastream/rpc.h>

__device__ int total = 5;
__constant__ int steps[2] = {10, 20};

extern "C" __global__ void nothing() {}
extern "C" __global__ void add(int *x, char small, double large) {
    x[threadIdx.x] += small + (int)large;
}
extern "C" __global__ void shape(int *x) {
    extern __shared__ int dynamic[];
    __shared__ volatile int fixed[4];
    unsigned sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    fixed[3] = 7, ((volatile int *)dynamic)[255] = 8;
    for (int i = 0; i < 6; i++)
        x[i] = sizes[i];
    x[6] = fixed[3], x[7] = ((volatile int *)dynamic)[255];
}
extern "C" __global__ void sum_warps(int *x) {
    int sum = threadIdx.x;
    for (int step = 16; step; step /= 2)
        sum += __shfl_xor_sync(0xffffffff, sum, step);
    x[threadIdx.x] = sum;
}
extern "C" __global__ void count(int *x) { x[0] = total += steps[x[1]]; }
extern "C" __global__ void insist(const int *x) { assert(x[0] == 0); }
extern "C" __global__ void allocate(int *x) {
    volatile int *cell = new int(9);
    x[0] = *cell;
    delete cell;
}
#ifndef QUIET
extern "C" __global__ void say(const int *x) { printf("%s is %d\n", "x", x[0]); }
__device__ __attribute__((noinline)) void mutter() { std::printf("hm\n"); }
extern "C" __global__ void say_within(const int *x) {
    if (x[0]) mutter();
}
extern "C" __global__ void ask(int *x) { x[0] = hs_call(1, 2); }
#endif
