/* Blocks and their tiles. Names end in an underscore to stay clear of a source's macros. */
#pragma once
#define HS_OWN_GROUPS 1
#ifdef __HIPCC_RTC__
/* hiprtc declares HIP's groups in every source, which lack reductions and most of CUDA's names. */
#define cooperative_groups hs_cooperative_groups
#endif

namespace hs_groups {

__device__ inline unsigned rank_() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
__device__ inline unsigned threads_() { return blockDim.x * blockDim.y * blockDim.z; }

/* What a tile of `Size_` lanes does. Bit 0 of a mask is the tile's first lane. */
#ifdef __HIPCC_RTC__
constexpr unsigned widest_ = HS_WAVE_LANES;
__device__ inline void meet_(unsigned size_) {
    hs_warp::meet(~0ull >> (64 - size_) << (hs_warp::lane() & -size_), {"a tile", 0});
}
__device__ inline void sync_(unsigned size_) { meet_(size_), hs_warp::syncwarp(); }

template <unsigned Size_> struct lanes_ {
    typedef decltype(__builtin_choose_expr(Size_ > 32, 0ull, 0u)) mask_;
    __device__ static mask_ ballot_(int vote_) {
        meet_(Size_);
        return hs_warp::ballot<Size_>(vote_);
    }
    template <class T_> __device__ static mask_ match_(T_ value_) {
        meet_(Size_);
        return hs_warp::match<Size_>(value_);
    }
#define HS_MOVE(name)                                                                              \
    template <class T_> __device__ static T_ name##_(T_ value_, unsigned by_) {                    \
        meet_(Size_);                                                                              \
        return hs_warp::name(value_, by_, Size_);                                                  \
    }
#else
constexpr unsigned widest_ = 32;
__device__ inline unsigned first_(unsigned size_) { return rank_() % 32 & -size_; }
__device__ inline unsigned members_(unsigned size_) {
    return ~0u >> (32 - size_) << (size_ == 32 ? 0 : first_(size_));
}
__device__ inline void sync_(unsigned size_) { __syncwarp(members_(size_)); }

template <unsigned Size_> struct lanes_ {
    typedef unsigned mask_;
    __device__ static mask_ ballot_(int vote_) {
        return (__ballot_sync(members_(Size_), vote_) & members_(Size_)) >> first_(Size_);
    }
    template <class T_> __device__ static mask_ match_(T_ value_) {
        return (__match_any_sync(members_(Size_), value_) & members_(Size_)) >> first_(Size_);
    }
#define HS_MOVE(name)                                                                              \
    template <class T_> __device__ static T_ name##_(T_ value_, unsigned by_) {                    \
        unsigned words_[(sizeof(T_) + 3) / 4] = {};                                                \
        memcpy(words_, &value_, sizeof(T_));                                                       \
        for (unsigned &word_ : words_)                                                             \
            word_ = __##name##_sync(members_(Size_), word_, by_, Size_);                           \
        memcpy((void *)&value_, words_, sizeof(T_));                                               \
        return value_;                                                                             \
    }
#endif
    HS_MOVE(shfl)
    HS_MOVE(shfl_up)
    HS_MOVE(shfl_down)
    HS_MOVE(shfl_xor)
#undef HS_MOVE
};

} // namespace hs_groups

namespace cooperative_groups {

/* A block, or a tile whose size is known only when the kernel runs. */
class thread_group {
  public:
    __device__ explicit thread_group(unsigned lanes_) : tile_(lanes_) {}
    __device__ unsigned num_threads() const { return tile_ ? tile_ : hs_groups::threads_(); }
    __device__ unsigned size() const { return num_threads(); }
    __device__ unsigned thread_rank() const { return hs_groups::rank_() & (tile_ - 1); }
    __device__ void sync() const {
        if (tile_)
            hs_groups::sync_(tile_);
        else
            __syncthreads();
    }

  private:
    unsigned tile_; /* 0 for the block */
};

class thread_block : public thread_group {
  public:
    __device__ thread_block() : thread_group(0) {}
    __device__ static void sync() { __syncthreads(); }
    __device__ static unsigned thread_rank() { return hs_groups::rank_(); }
    __device__ static unsigned num_threads() { return hs_groups::threads_(); }
    __device__ static unsigned size() { return num_threads(); }
    __device__ static dim3 group_index() { return dim3(blockIdx.x, blockIdx.y, blockIdx.z); }
    __device__ static dim3 thread_index() { return dim3(threadIdx.x, threadIdx.y, threadIdx.z); }
    __device__ static dim3 dim_threads() { return dim3(blockDim.x, blockDim.y, blockDim.z); }
    __device__ static dim3 group_dim() { return dim_threads(); }
};

__device__ inline thread_block this_thread_block() { return thread_block(); }

struct grid_group {
    typedef unsigned long long count_;
    __device__ static count_ block_rank() {
        return ((count_)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
    __device__ static count_ num_blocks() { return (count_)gridDim.x * gridDim.y * gridDim.z; }
    __device__ static count_ thread_rank() {
        return block_rank() * hs_groups::threads_() + hs_groups::rank_();
    }
    __device__ static count_ num_threads() { return num_blocks() * hs_groups::threads_(); }
    __device__ static count_ size() { return num_threads(); }
    /* A backend that has cooperative launches declares these. */
    template <class Grid_ = grid_group> __device__ void sync() const { hs_grid_sync(Grid_()); }
    template <class Grid_ = grid_group> __device__ bool is_valid() const {
        return hs_grid_is_valid(Grid_());
    }
};

__device__ inline grid_group this_grid() { return grid_group(); }

template <unsigned Size_, class Parent_ = void> class thread_block_tile;

template <unsigned Size_> class thread_block_tile<Size_, void> : public thread_group {
    static_assert(Size_ && !(Size_ & (Size_ - 1)) && Size_ <= hs_groups::widest_,
                  "a tile's size must be a power of two, and no more than a warp");
    typedef hs_groups::lanes_<Size_> lanes_;
    typedef typename lanes_::mask_ mask_;
    unsigned parent_rank_, parent_size_;

  public:
    template <class Parent_>
    __device__ thread_block_tile(const Parent_ &parent_, int)
        : thread_group(Size_), parent_rank_(parent_.thread_rank()), parent_size_(parent_.size()) {}
    __device__ static void sync() { hs_groups::sync_(Size_); }
    __device__ static unsigned thread_rank() { return hs_groups::rank_() % Size_; }
    __device__ static constexpr unsigned num_threads() { return Size_; }
    __device__ static constexpr unsigned size() { return Size_; }
    __device__ unsigned meta_group_rank() const { return parent_rank_ / Size_; }
    __device__ unsigned meta_group_size() const { return (parent_size_ + Size_ - 1) / Size_; }

    template <class T_> __device__ T_ shfl(T_ value_, int source_) const {
        return lanes_::shfl_(value_, source_);
    }
    template <class T_> __device__ T_ shfl_up(T_ value_, unsigned by_) const {
        return lanes_::shfl_up_(value_, by_);
    }
    template <class T_> __device__ T_ shfl_down(T_ value_, unsigned by_) const {
        return lanes_::shfl_down_(value_, by_);
    }
    template <class T_> __device__ T_ shfl_xor(T_ value_, unsigned bits_) const {
        return lanes_::shfl_xor_(value_, bits_);
    }
    __device__ mask_ ballot(int vote_) const { return lanes_::ballot_(vote_); }
    __device__ int any(int vote_) const { return ballot(vote_) != 0; }
    __device__ int all(int vote_) const { return ballot(!vote_) == 0; }
    template <class T_> __device__ mask_ match_any(T_ value_) const {
        return lanes_::match_(value_);
    }
    template <class T_> __device__ mask_ match_all(T_ value_, int &agreed_) const {
        mask_ present_ = ballot(1);
        agreed_ = match_any(value_) == present_;
        return agreed_ ? present_ : 0;
    }
};

template <unsigned Size_, class Parent_>
class thread_block_tile : public thread_block_tile<Size_, void> {
  public:
    __device__ explicit thread_block_tile(const Parent_ &parent_)
        : thread_block_tile<Size_, void>(parent_, 0) {}
};

template <unsigned Size_, class Parent_>
__device__ inline thread_block_tile<Size_, Parent_> tiled_partition(const Parent_ &parent_) {
    return thread_block_tile<Size_, Parent_>(parent_);
}

/* Traps unless the size is a power of two, and no more than a warp. */
__device__ inline thread_group tiled_partition(const thread_group &, unsigned size_) {
    if (!size_ || size_ & (size_ - 1) || size_ > hs_groups::widest_) __trap();
    return thread_group(size_);
}

__device__ inline thread_block_tile<1> this_thread() {
    return tiled_partition<1>(this_thread_block());
}

template <class Group_> __device__ inline void sync(const Group_ &group_) { group_.sync(); }
template <class Group_> __device__ inline unsigned thread_rank(const Group_ &group_) {
    return group_.thread_rank();
}
template <class Group_> __device__ inline unsigned group_size(const Group_ &group_) {
    return group_.size();
}

} // namespace cooperative_groups
