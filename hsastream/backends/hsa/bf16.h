/* <hip/hip_bf16.h> and <cuda_bf16.h>. Only some releases of hiprtc have the type built in. */
#ifdef _HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_
typedef __hip_bfloat16 __nv_bfloat16, nv_bfloat16;
#else
#include <hs_bf16.hpp>
#endif
