/* The type and conversions of <hip/hip_bf16.h>, over the older type that hiprtc has built in. */
#pragma once
#ifndef _HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_
typedef hip_bfloat16 __hip_bfloat16;
__device__ inline __hip_bfloat16 __float2bfloat16(float value) { return __hip_bfloat16(value); }
__device__ inline float __bfloat162float(__hip_bfloat16 value) { return float(value); }
#endif
typedef __hip_bfloat16 __nv_bfloat16;
