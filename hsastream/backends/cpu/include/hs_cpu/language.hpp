// The HIP and CUDA kernel language for a host compiler. It comes before the user's source, and
// includes no heavy standard header: those would double the time of a compile.
#pragma once
#include "atomics.hpp"
#include "grid.hpp"
#include "half.hpp"
#include "intrinsics.hpp"
#include "math.hpp"
#include "warp.hpp"
#include <float.h>
#include <hs_macros.h>
#include <limits.h>

#define __HSASTREAM_CPU__ 1

// The first pass's object file is read and never run. Its alignments mark kernels, and its bounds
// ride on the one attribute of each compiler that takes a template's constant. See symbols.py.
#ifndef HS_CPU_FIRST_PASS
#define __global__
#define __launch_bounds__(...)
#define __constant__ __attribute__((used))
#else
#define __global__ __attribute__((used, aligned(512)))
#define __constant__ __attribute__((used, retain)) // which flags its section
#define __launch_bounds__(...) HS_CPU_BOUND(__VA_ARGS__, 0)
#ifdef __clang__
#define HS_CPU_BOUND(size, ...) __attribute__((aligned(1024), annotate("hs_bound", (int)(size))))
#else
#define HS_CPU_BOUND(size, ...) __attribute__((patchable_function_entry((int)(size), (int)(size))))
#endif
#endif

#define __device__
#define __host__
#define __managed__
#define __grid_constant__
// A group runs on one thread from start to end.
#define __shared__ thread_local
#define __forceinline__ inline __attribute__((always_inline))
// It is empty, as the C++ library also writes it inside __attribute__. Checking needs that too:
// GCC does not report the copy of a struct into or out of a call.
#define __noinline__
#ifndef __clang__
#define __builtin_assume(condition) ((void)0)
#endif
#define __align__(bytes) __attribute__((aligned(bytes)))

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#include <hs_intrinsics.hpp>

typedef long clock_t;

extern "C" {
clock_t clock() noexcept;
int printf(const char *, ...);
void *malloc(size_t) noexcept;
void free(void *) noexcept;
void *memcpy(void *, const void *, size_t) noexcept;
void *memset(void *, int, size_t) noexcept;

// The module binds to this in place of libc's, which would end the process.
__attribute__((noreturn)) void abort() noexcept { hs_cpu::fail("trap (abort)"); }
}

[[noreturn]] static inline void __trap() { hs_cpu::fail("trap"); }
