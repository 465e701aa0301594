/* Scans over a tile. Names end in an underscore to stay clear of a source's macros. */
#pragma once
#include <cooperative_groups/reduce.h>
#if !defined(HS_OWN_GROUPS) && __has_include(<hs_vendor/cooperative_groups/scan.h>)
#include <hs_vendor/cooperative_groups/scan.h>
#else
namespace cooperative_groups {

template <unsigned Size_, class Parent_, class T_, class Op_ = plus<T_>>
__device__ inline auto inclusive_scan(const thread_block_tile<Size_, Parent_> &tile_, T_ value_,
                                      Op_ op_ = {}) -> decltype(op_(value_, value_)) {
    decltype(op_(value_, value_)) total_ = value_;
    for (unsigned by_ = 1; by_ < Size_; by_ *= 2) {
        auto before_ = tile_.shfl_up(total_, by_);
        if (tile_.thread_rank() >= by_) total_ = op_(total_, before_);
    }
    return total_;
}

/* As in CUDA, the first thread gets zero, whatever the operation. */
template <unsigned Size_, class Parent_, class T_, class Op_ = plus<T_>>
__device__ inline auto exclusive_scan(const thread_block_tile<Size_, Parent_> &tile_, T_ value_,
                                      Op_ op_ = {}) -> decltype(op_(value_, value_)) {
    auto before_ = tile_.shfl_up(inclusive_scan(tile_, value_, op_), 1);
    return tile_.thread_rank() ? before_ : decltype(before_){};
}

} // namespace cooperative_groups
#endif
