// The collectives of a block: CUB's where NVRTC has them, and otherwise our own. CUB's header of
// this name holds host code, which NVRTC refuses.
#pragma once
#if defined(__CUDACC_RTC__) && __has_include(<cub/block/block_reduce.cuh>)
#include <cub/block/block_load.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#else
#include <hs_collectives.hpp>
namespace cub = hs_cub;
#endif
