/* Reduction over a tile. Names end in an underscore to stay clear of a source's macros. */
#pragma once
#include <cooperative_groups.h>
#if !defined(HS_OWN_GROUPS) && __has_include(<hs_vendor/cooperative_groups/reduce.h>)
#include <hs_vendor/cooperative_groups/reduce.h>
#else
namespace cooperative_groups {

#define HS_OPERATION(name, result)                                                                 \
    template <class T_> struct name {                                                              \
        __device__ T_ operator()(T_ a_, T_ b_) const { return result; }                            \
    };
HS_OPERATION(plus, a_ + b_)
/* These two give the lesser and the greater value, not a comparison. */
HS_OPERATION(less, b_ < a_ ? b_ : a_)
HS_OPERATION(greater, a_ < b_ ? b_ : a_)
HS_OPERATION(bit_and, (a_ & b_))
HS_OPERATION(bit_or, a_ | b_)
HS_OPERATION(bit_xor, a_ ^ b_)
#undef HS_OPERATION

/* Every thread of the tile gets the result. */
template <unsigned Size_, class Parent_, class T_, class Op_>
__device__ inline auto reduce(const thread_block_tile<Size_, Parent_> &tile_, T_ value_, Op_ &&op_)
    -> decltype(op_(value_, value_)) {
    decltype(op_(value_, value_)) total_ = value_;
    for (unsigned by_ = Size_ / 2; by_; by_ /= 2)
        total_ = op_(total_, tile_.shfl_xor(total_, by_));
    return total_;
}

} // namespace cooperative_groups
#endif
