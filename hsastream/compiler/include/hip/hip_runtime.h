/* Kernels see what this declares without asking. HIP source expects one of two platforms, and may
 * have no code for a third. Like NVIDIA's GPUs, the cpu backend has warps of 32. */
#if !defined(__HIPCC_RTC__) && !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#define __HIP_PLATFORM_NVIDIA__ 1
#endif
#ifdef HS_CUDA_BY_SUFFIX
#error "the language is unclear: the file's name says CUDA, but it includes HIP's header"
#endif
