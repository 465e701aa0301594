// Where the running work-item is.
#pragma once
#include "../../../../native/cpu/work.h"
#include "vectors.hpp"

constexpr int warpSize = 32;

namespace hs_cpu {

// These are static and their addresses are never taken, so the compiler knows that no store through
// a pointer changes them. That lets it keep them in registers and vectorise a group's loop.
__attribute__((unused)) static __thread uint3 threadIdx, blockIdx, blockDim, gridDim;
static __thread const hs_cpu_work *work;

[[noreturn]] static inline void fail(const char *what) {
    work->fail("%s in block [%u,%u,%u], thread [%u,%u,%u]", what, blockIdx.x, blockIdx.y,
               blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    __builtin_unreachable();
}

[[noreturn]] static inline void fail_at(unsigned line, const char *what) {
    work->fail("line %u: %s in block [%u,%u,%u]", line, what, blockIdx.x, blockIdx.y, blockIdx.z);
    __builtin_unreachable();
}

} // namespace hs_cpu

using hs_cpu::blockDim;
using hs_cpu::blockIdx;
using hs_cpu::gridDim;
using hs_cpu::threadIdx;
