/* The macros that HIP source sees. Off AMD, warps are those of HIP's NVIDIA platform. */
#ifndef __HIPCC__
#define __HIPCC__ 1
#endif
#ifndef __HIP_DEVICE_COMPILE__
#define __HIP_DEVICE_COMPILE__ 1
#endif
#if !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#ifdef __HIPCC_RTC__
#define __HIP_PLATFORM_AMD__ 1
#else
#define __HIP_PLATFORM_NVIDIA__ 1
#endif
#endif
