/* Cooperative groups within a block. NVIDIA's header has more, and is used where there is one. */
#pragma once
#if defined(__CUDACC_RTC__) && __has_include(<hs_vendor/cooperative_groups.h>)
#include <hs_vendor/cooperative_groups.h>
#else
#include <hs_groups.hpp>
#endif
