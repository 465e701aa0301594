/* __half and __half2. hiprtc and the cpu backend have the types, and some of their functions. */
#pragma once
#ifdef __CUDACC_RTC__
#include <hs_vendor/cuda_fp16.h>
#else
#include <hs_rounding.hpp>
#define HS_ONE __half
#define HS_TWO __half2
#define HS_NAME(before, after) before##half##after
#include <hs_float16.hpp>
#endif
