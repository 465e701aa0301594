/* The macros that CUDA source sees. The options can define any of them otherwise. */
#ifndef __CUDACC_RTC__
#ifndef __CUDACC__
#define __CUDACC__ 1
#endif
#ifndef __CUDACC_VER_MAJOR__
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#endif
/* The first GPU with all of our intrinsics, such as bfloat16 and a warp's reductions. */
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 800
#endif
#endif

#ifndef HS_KEEP_HIP_MACROS
#undef __HIP__
#undef __HIPCC__
#undef __HIP_DEVICE_COMPILE__
#undef __HIP_PLATFORM_AMD__
#undef __HIP_PLATFORM_HCC__
#undef __AMDGCN__
#undef __AMDGPU__
#undef __AMDGCN_WAVEFRONT_SIZE
#undef __AMDGCN_WAVEFRONT_SIZE__
#endif
