// CUB's collectives of a block, for where CUB itself cannot go. They use only shared memory and
// barriers. Names end in an underscore to stay clear of a source's macros.
#pragma once

namespace hs_cub {

enum BlockReduceAlgorithm {
    BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY,
    BLOCK_REDUCE_RAKING,
    BLOCK_REDUCE_WARP_REDUCTIONS
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
#define HS_ALGORITHMS(way)                                                                         \
    way##_DIRECT, way##_STRIPED, way##_VECTORIZE, way##_TRANSPOSE, way##_WARP_TRANSPOSE,           \
        way##_WARP_TRANSPOSE_TIMESLICED
enum BlockLoadAlgorithm { HS_ALGORITHMS(BLOCK_LOAD) };
enum BlockStoreAlgorithm { HS_ALGORITHMS(BLOCK_STORE) };
#undef HS_ALGORITHMS

#define HS_OPERATION(name, result)                                                                 \
    struct name {                                                                                  \
        template <class T_> __device__ T_ operator()(T_ a_, T_ b_) const { return result; }        \
    };
HS_OPERATION(Sum, a_ + b_)
HS_OPERATION(Min, b_ < a_ ? b_ : a_)
HS_OPERATION(Max, a_ < b_ ? b_ : a_)
#undef HS_OPERATION

template <int X_, int Y_, int Z_> __device__ inline int rank_() {
    return (Z_ == 1 ? 0 : threadIdx.z * X_ * Y_) + (Y_ == 1 ? 0 : threadIdx.y * X_) + threadIdx.x;
}

// Bytes, because shared memory cannot hold a type that has a constructor.
template <class T_, int Count_> struct slots_ {
    alignas(T_) char bytes_[Count_ * sizeof(T_)];
    __device__ T_ &operator[](int at_) { return ((T_ *)bytes_)[at_]; }
};

template <class T_, int N_, class Op_> __device__ inline T_ fold_(T_ (&items_)[N_], Op_ op_) {
    T_ total_ = items_[0];
    for (int i_ = 1; i_ < N_; i_++)
        total_ = op_(total_, items_[i_]);
    return total_;
}

// The result is for the first thread. Operands keep their order.
template <class T_, int X_, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y_ = 1,
          int Z_ = 1>
class BlockReduce {
    static constexpr int threads_ = X_ * Y_ * Z_;
    slots_<T_, threads_> &at_;

  public:
    typedef slots_<T_, threads_> TempStorage;
    __device__ BlockReduce(TempStorage &storage_) : at_(storage_) {}

    template <class Op_> __device__ T_ Reduce(T_ value_, Op_ op_, int valid_ = threads_) {
        int me_ = rank_<X_, Y_, Z_>();
        for (int by_ = 1; by_ < threads_; by_ *= 2) {
            if (me_ % (2 * by_) == by_) at_[me_] = value_;
            __syncthreads();
            if (me_ % (2 * by_) == 0 && me_ + by_ < threads_ && me_ + by_ < valid_)
                value_ = op_(value_, at_[me_ + by_]);
        }
        __syncthreads();
        return value_;
    }
    template <int N_, class Op_> __device__ T_ Reduce(T_ (&items_)[N_], Op_ op_) {
        return Reduce(fold_(items_, op_), op_);
    }
    __device__ T_ Sum(T_ value_, int valid_ = threads_) {
        return Reduce(value_, hs_cub::Sum(), valid_);
    }
    template <int N_> __device__ T_ Sum(T_ (&items_)[N_]) { return Reduce(items_, hs_cub::Sum()); }
};

// Input and output are each a value or an array. The last argument, if any, either receives the
// block's total, or is called with it by the first warp and returns what comes before the block.
template <class T_, int X_, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y_ = 1, int Z_ = 1>
class BlockScan {
    static constexpr int threads_ = X_ * Y_ * Z_;
    slots_<T_, threads_ + 1> &at_; // the last holds what comes before the block

    __device__ bool finish_() { return false; }
    __device__ bool finish_(T_ &total_) { return total_ = at_[threads_ - 1], false; }
    template <class Prefix_> __device__ bool finish_(Prefix_ &prefix_) {
        if (int me_ = rank_<X_, Y_, Z_>(); me_ < 32) {
            T_ before_ = prefix_(T_(at_[threads_ - 1]));
            if (me_ == 0) at_[threads_] = before_;
        }
        __syncthreads();
        return true;
    }

    template <bool Inclusive_, int N_, class Op_, class... Last_>
    __device__ void scan_(T_ (&in_)[N_], T_ (&out_)[N_], const T_ *first_, Op_ op_,
                          Last_ &...last_) {
        int me_ = rank_<X_, Y_, Z_>();
        T_ sum_ = fold_(in_, op_);
        at_[me_] = sum_;
        __syncthreads();
        for (int by_ = 1; by_ < threads_; by_ *= 2) {
            if (me_ >= by_) sum_ = op_(at_[me_ - by_], sum_);
            __syncthreads();
            at_[me_] = sum_;
            __syncthreads();
        }
        if (finish_(last_...)) first_ = &at_[threads_];
        if (first_) sum_ = *first_;
        if (me_) sum_ = first_ ? T_(op_(sum_, at_[me_ - 1])) : at_[me_ - 1];
        __syncthreads();
        for (int i_ = 0; i_ < N_; i_++) {
            T_ next_ = first_ || me_ || i_ ? T_(op_(sum_, in_[i_])) : in_[i_];
            out_[i_] = Inclusive_ ? next_ : sum_;
            sum_ = next_;
        }
    }
    template <bool Inclusive_, class Op_, class... Last_>
    __device__ void scan_(T_ in_, T_ &out_, const T_ *first_, Op_ op_, Last_ &...last_) {
        T_ items_[] = {in_};
        scan_<Inclusive_>(items_, items_, first_, op_, last_...);
        out_ = items_[0];
    }

  public:
    typedef slots_<T_, threads_ + 1> TempStorage;
    __device__ BlockScan(TempStorage &storage_) : at_(storage_) {}

    template <class In_, class Out_, class Op_, class... Last_>
    __device__ void InclusiveScan(In_ &&in_, Out_ &out_, Op_ op_, Last_ &...last_) {
        scan_<true>(in_, out_, nullptr, op_, last_...);
    }
    template <class In_, class Out_, class Op_, class... Total_>
    __device__ void ExclusiveScan(In_ &&in_, Out_ &out_, T_ first_, Op_ op_, Total_ &...total_) {
        scan_<false>(in_, out_, &first_, op_, total_...);
    }
    template <class In_, class Out_, class Op_, class Prefix_>
    __device__ auto ExclusiveScan(In_ &&in_, Out_ &out_, Op_ op_, Prefix_ &prefix_)
        -> decltype(void(prefix_(at_[0]))) {
        scan_<false>(in_, out_, nullptr, op_, prefix_);
    }
    template <class In_, class Out_, class... Last_>
    __device__ void InclusiveSum(In_ &&in_, Out_ &out_, Last_ &...last_) {
        scan_<true>(in_, out_, nullptr, Sum(), last_...);
    }
    template <class In_, class Out_, class... Last_>
    __device__ void ExclusiveSum(In_ &&in_, Out_ &out_, Last_ &...last_) {
        const T_ zero_{};
        scan_<false>(in_, out_, &zero_, Sum(), last_...);
    }
};

// Every algorithm but the striped one gives each thread a run of consecutive items.
template <bool Striped_, int N_, int X_, int Y_, int Z_> __device__ inline int place_(int item_) {
    int me_ = rank_<X_, Y_, Z_>();
    return Striped_ ? item_ * X_ * Y_ * Z_ + me_ : me_ * N_ + item_;
}

template <class T_, int X_, int N_, BlockLoadAlgorithm How_ = BLOCK_LOAD_DIRECT, int Y_ = 1,
          int Z_ = 1>
struct BlockLoad {
    struct TempStorage {};
    __device__ BlockLoad() {}
    __device__ BlockLoad(TempStorage &) {}
    template <class From_>
    __device__ void Load(From_ from_, T_ (&items_)[N_], int valid_ = N_ * X_ * Y_ * Z_) {
        for (int i_ = 0; i_ < N_; i_++)
            if (int at_ = place_ < How_ == BLOCK_LOAD_STRIPED, N_, X_, Y_, Z_ > (i_); at_ < valid_)
                items_[i_] = from_[at_];
    }
    template <class From_, class Rest_>
    __device__ void Load(From_ from_, T_ (&items_)[N_], int valid_, Rest_ rest_) {
        for (T_ &item_ : items_)
            item_ = rest_;
        Load(from_, items_, valid_);
    }
};

template <class T_, int X_, int N_, BlockStoreAlgorithm How_ = BLOCK_STORE_DIRECT, int Y_ = 1,
          int Z_ = 1>
struct BlockStore {
    struct TempStorage {};
    __device__ BlockStore() {}
    __device__ BlockStore(TempStorage &) {}
    template <class To_>
    __device__ void Store(To_ to_, T_ (&items_)[N_], int valid_ = N_ * X_ * Y_ * Z_) {
        for (int i_ = 0; i_ < N_; i_++)
            if (int at_ = place_ < How_ == BLOCK_STORE_STRIPED, N_, X_, Y_, Z_ > (i_); at_ < valid_)
                to_[at_] = items_[i_];
    }
};

} // namespace hs_cub
