/* bfloat16 and its pair, under CUDA's names and HIP's. */
#pragma once
#include <cuda_fp16.h>
#ifdef __CUDACC_RTC__
#include <hs_vendor/cuda_bf16.h>
typedef __nv_bfloat16 __hip_bfloat16;
typedef __nv_bfloat162 __hip_bfloat162;
#else
/* Only some releases of hiprtc have the types built in. */
#ifndef _HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_
#include <hs_bf16.hpp>
#endif
typedef __hip_bfloat16 __nv_bfloat16, nv_bfloat16;
typedef __hip_bfloat162 __nv_bfloat162, nv_bfloat162;
#endif
