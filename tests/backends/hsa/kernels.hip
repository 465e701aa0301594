#include <cmath>
#include <hip/hip_runtime.h>
#include <stdint.h>

static_assert(sizeof(uint8_t) == 1 && sizeof(std::int64_t) == 8 && INT16_MIN == -32768);

__device__ int table[3] = {4, 5, 6};

extern "C" __global__ void append(int *log, int value) { log[++log[0]] = value; }

extern "C" __global__ void hold(volatile int *gate) {
    gate[1] = 1;
    while (!gate[0])
        __builtin_amdgcn_s_sleep(1);
}

extern "C" __global__ void trap() { __builtin_trap(); }

extern "C" __global__ void sizes(unsigned *out) {
    out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
    out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z;
}

// Version 5 has the queue's address 200 bytes into the hidden arguments.
extern "C" __global__ void which_queue(unsigned long *out) {
    out[0] = ((const unsigned long *)__builtin_amdgcn_implicitarg_ptr())[25];
    out[1] = (unsigned long)__builtin_amdgcn_queue_ptr();
}

extern "C" __global__ void greet(int value) { printf("%d\n", value); }
