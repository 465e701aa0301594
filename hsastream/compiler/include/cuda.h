/* Kernels see what this declares without asking; it only lets their #include succeed. */
#pragma once
#ifdef __CUDACC_RTC__
typedef struct alignas(64) CUtensorMap_st {
    unsigned long long opaque[16];
} CUtensorMap;
#endif
