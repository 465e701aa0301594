// The system's on cpu, and otherwise our own.
#if !defined(__HIPCC_RTC__) && !defined(__CUDACC_RTC__)
#include_next <inttypes.h>
#else
#include <hs_std/cstdint.hpp>
#endif
