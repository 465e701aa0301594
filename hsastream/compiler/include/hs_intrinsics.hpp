// CUDA's intrinsics that hiprtc and the host's compiler lack, or where hiprtc's answer differs.
// They are templates, so that source which defines one for itself gets its own.
#pragma once

#define HS_INTRINSIC template <class = void> __device__ inline __attribute__((always_inline))

namespace hs_detail {
template <int Bytes> struct word {
    typedef unsigned long long type;
};
template <> struct word<4> {
    typedef unsigned type;
};
template <> struct word<2> {
    typedef unsigned short type;
};
template <> struct word<1> {
    typedef unsigned char type;
};
template <class T> struct same {
    typedef T type;
};

// Code that goes round the first cache expects to see what other blocks have written.
template <class T> __device__ inline T load_afresh(const T *address) {
    typedef typename word<alignof(T)>::type Word;
    Word words[sizeof(T) / sizeof(Word)];
    for (unsigned i = 0; i < sizeof(T) / sizeof(Word); i++)
        words[i] = ((const volatile Word *)address)[i];
    T value;
    __builtin_memcpy((void *)&value, words, sizeof(T));
    return value;
}
template <class T> __device__ inline void store_through(T *address, T value) {
    typedef typename word<alignof(T)>::type Word;
    Word words[sizeof(T) / sizeof(Word)];
    __builtin_memcpy(words, &value, sizeof(T));
    for (unsigned i = 0; i < sizeof(T) / sizeof(Word); i++)
        ((volatile Word *)address)[i] = words[i];
}

// Applies an operation to each byte or each half of two words.
template <class Part, class Operation>
__device__ inline unsigned packed(unsigned a, unsigned b, Operation operation) {
    constexpr unsigned bits = 8 * sizeof(Part);
    unsigned result = 0;
    for (unsigned at = 0; at < 32; at += bits)
        result |= (operation(Part(a >> at), Part(b >> at)) & ((1u << bits) - 1)) << at;
    return result;
}
template <class Part> __device__ inline int clamped(int x) {
    constexpr int count = 1 << 8 * sizeof(Part), low = Part(-1) < 0 ? -count / 2 : 0;
    return x < low ? low : x >= low + count ? low + count - 1 : x;
}
template <class A, class B> __device__ inline unsigned dot(unsigned a, unsigned b, unsigned sum) {
    for (unsigned i = 0; i < 4 / sizeof(A); i++)
        sum += A(a >> 8 * sizeof(A) * i) * B(b >> 8 * i);
    return sum;
}

// The float next to x in a direction: 'd'own, 'u'p or to 'z'ero.
template <char Way> __device__ inline float directed(double x) {
    float near = x;
    bool outward = Way == 'u' ? x > 0 : Way == 'd' && x < 0;
    int step = outward ? fabs(double(near)) < fabs(x) : -(fabs(double(near)) > fabs(x));
    return __int_as_float(__float_as_int(near) + step);
}
// An inexact sum is made odd, so that it cannot be taken for a float.
template <char Way> __device__ inline float directed_sum(double x, double y) {
    double sum = x + y, part = sum - x, lost = (x - (sum - part)) + (y - part);
    if (sum == 0)
        return Way == 'd' && (__double_as_longlong(x) | __double_as_longlong(y)) ? -0.0f : sum;
    if (lost < 0 || lost > 0)
        sum = __longlong_as_double((__double_as_longlong(sum) - ((lost < 0) != (sum < 0))) | 1);
    return directed<Way>(sum);
}
} // namespace hs_detail

template <class T> __device__ inline T __ldca(const T *address) { return *address; }
template <class T> __device__ inline T __ldcs(const T *address) { return *address; }
template <class T> __device__ inline T __ldlu(const T *address) { return *address; }
template <class T> __device__ inline T __ldcg(const T *address) {
    return hs_detail::load_afresh(address);
}
template <class T> __device__ inline T __ldcv(const T *address) {
    return hs_detail::load_afresh(address);
}
#define HS_STORE(name, action)                                                                     \
    template <class T>                                                                             \
    __device__ inline void name(T *address, typename hs_detail::same<T>::type value) {             \
        action;                                                                                    \
    }
HS_STORE(__stwb, *address = value)
HS_STORE(__stcs, *address = value)
HS_STORE(__stcg, hs_detail::store_through(address, value))
HS_STORE(__stwt, hs_detail::store_through(address, value))
#undef HS_STORE

#define HS_EXTREMES(prefix, T)                                                                     \
    HS_INTRINSIC T prefix##min(T a, T b) { return b < a ? b : a; }                                 \
    HS_INTRINSIC T prefix##max(T a, T b) { return a < b ? b : a; }
HS_EXTREMES(u, unsigned)
HS_EXTREMES(ll, long long)
HS_EXTREMES(ull, unsigned long long)
#undef HS_EXTREMES

#define HS_DOTS(T, Half, Byte)                                                                     \
    HS_INTRINSIC T __dp4a(T a, T b, T sum) { return hs_detail::dot<Byte, Byte>(a, b, sum); }       \
    HS_INTRINSIC T __dp2a_lo(T a, T b, T sum) { return hs_detail::dot<Half, Byte>(a, b, sum); }    \
    HS_INTRINSIC T __dp2a_hi(T a, T b, T sum) {                                                    \
        return hs_detail::dot<Half, Byte>(a, b >> 16, sum);                                        \
    }
HS_DOTS(int, short, signed char)
HS_DOTS(unsigned, unsigned short, unsigned char)
#undef HS_DOTS

// The parts' type is a parameter, so that nothing is instantiated until it is called.
#define HS_PACKED_AS(name, Type, result)                                                           \
    template <class Part = Type> __device__ inline unsigned name(unsigned x, unsigned y) {         \
        return hs_detail::packed<Part>(x, y, [](int a, int b) -> int { return result; });          \
    }
#define HS_PACKED(name, sign, result)                                                              \
    HS_PACKED_AS(__v##name##2, sign short, result) HS_PACKED_AS(__v##name##4, sign char, result)
#define HS_PACKED_BOTH(name, result)                                                               \
    HS_PACKED(name##s, signed, result) HS_PACKED(name##u, unsigned, result)
// clang-format off
HS_PACKED(add, unsigned, a + b) HS_PACKED(sub, unsigned, a - b)
HS_PACKED(addss, signed, hs_detail::clamped<Part>(a + b))
HS_PACKED(subss, signed, hs_detail::clamped<Part>(a - b))
HS_PACKED(addus, unsigned, hs_detail::clamped<Part>(a + b))
HS_PACKED(subus, unsigned, hs_detail::clamped<Part>(a - b))
HS_PACKED(avgu, unsigned, (a + b + 1) >> 1)
HS_PACKED(cmpeq, unsigned, -(a == b)) HS_PACKED(cmpne, unsigned, -(a != b))
HS_PACKED_BOTH(cmplt, -(a < b)) HS_PACKED_BOTH(cmple, -(a <= b))
HS_PACKED_BOTH(cmpgt, -(a > b)) HS_PACKED_BOTH(cmpge, -(a >= b))
HS_PACKED_BOTH(min, a < b ? a : b) HS_PACKED_BOTH(max, a < b ? b : a)
HS_PACKED_BOTH(absdiff, a < b ? b - a : a - b)
// clang-format on
#undef HS_PACKED_AS
#undef HS_PACKED
#undef HS_PACKED_BOTH

#ifdef __HIPCC_RTC__
    // hiprtc's averages overflow, its conversions ignore their direction, its rounded arithmetic is
    // fused, and it saturates NaN to NaN. Ours take their names.
    __device__ inline __half hs_hadd(__half a, __half b) {
    return __hadd(a, b);
}
#define __hadd hs_hadd
#define __rhadd hs_rhadd
#define __uhadd hs_uhadd
#define __urhadd hs_urhadd
#define __funnelshift_lc hs_funnelshift_lc
#define __funnelshift_rc hs_funnelshift_rc
#define __int2float_rd hs_int2float_rd
#define __int2float_ru hs_int2float_ru
#define __int2float_rz hs_int2float_rz
#define __uint2float_rd hs_uint2float_rd
#define __uint2float_ru hs_uint2float_ru
#define __uint2float_rz hs_uint2float_rz
#define __double2float_rd hs_double2float_rd
#define __double2float_ru hs_double2float_ru
#define __double2float_rz hs_double2float_rz
#define __saturatef hs_saturatef
#define __fsqrt_rn hs_fsqrt_rn
#define __fadd_rn hs_fadd_rn
#define __fsub_rn hs_fsub_rn
#define __fmul_rn hs_fmul_rn
#define __dadd_rn hs_dadd_rn
#define __dsub_rn hs_dsub_rn
#define __dmul_rn hs_dmul_rn
HS_INTRINSIC float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
HS_INTRINSIC float __fsqrt_rn(float x) { return sqrt(double(x)); }
#define HS_UNFUSED(T, name, op)                                                                    \
    HS_INTRINSIC T name(T x, T y) { _Pragma("clang fp contract(off)") return x op y; }
HS_UNFUSED(float, __fadd_rn, +)
HS_UNFUSED(float, __fsub_rn, -)
HS_UNFUSED(float, __fmul_rn, *)
HS_UNFUSED(double, __dadd_rn, +)
HS_UNFUSED(double, __dsub_rn, -)
HS_UNFUSED(double, __dmul_rn, *)
#undef HS_UNFUSED

// hiprtc compares integers of two types as doubles, and returns a double. The attribute makes ours
// win against its templates, and the remainder keeps ours to integers.
#define HS_MIXED(name, op)                                                                         \
    template <class A, class B, class Whole = decltype(A() % B())>                                 \
    __device__ inline Whole name(A a, B b) __attribute__((enable_if(true, ""))) {                  \
        return Whole(a) op Whole(b) ? a : b;                                                       \
    }
HS_MIXED(min, <)
HS_MIXED(max, >)
#undef HS_MIXED

// hiprtc has textures, but nothing here can make one to give to a kernel.
typedef void *hs_texture __attribute__((unavailable("Textures and surfaces are not supported")));
#define hipTextureObject_t hs_texture
#define hipSurfaceObject_t hs_texture

// An atomic for the whole device is also one for a block.
#define atomicAdd_block atomicAdd
#define atomicSub_block atomicSub
#define atomicExch_block atomicExch
#define atomicMin_block atomicMin
#define atomicMax_block atomicMax
#define atomicInc_block atomicInc
#define atomicDec_block atomicDec
#define atomicCAS_block atomicCAS
#define atomicAnd_block atomicAnd
#define atomicOr_block atomicOr
#define atomicXor_block atomicXor
#endif

HS_INTRINSIC int __hadd(int x, int y) { return ((long long)x + y) >> 1; }
HS_INTRINSIC int __rhadd(int x, int y) { return ((long long)x + y + 1) >> 1; }
HS_INTRINSIC unsigned __uhadd(unsigned x, unsigned y) { return ((long long)x + y) >> 1; }
HS_INTRINSIC unsigned __urhadd(unsigned x, unsigned y) { return ((long long)x + y + 1) >> 1; }
HS_INTRINSIC unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
    return shift < 32 ? __funnelshift_l(low, high, shift) : low;
}
HS_INTRINSIC unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return shift < 32 ? __funnelshift_r(low, high, shift) : high;
}

// A double holds a product of floats exactly, and never rounds a quotient or a root to a float.
#define HS_DIRECTED_AS(way, name, parameters, result)                                              \
    template <char Way = way> __device__ inline float name parameters { return hs_detail::result; }
#define HS_DIRECTED(suffix, way)                                                                   \
    HS_DIRECTED_AS(way, __double2float_##suffix, (double x), directed<Way>(x))                     \
    HS_DIRECTED_AS(way, __int2float_##suffix, (int x), directed<Way>(x))                           \
    HS_DIRECTED_AS(way, __uint2float_##suffix, (unsigned x), directed<Way>(x))                     \
    HS_DIRECTED_AS(way, __fadd_##suffix, (float x, float y), directed_sum<Way>(x, y))              \
    HS_DIRECTED_AS(way, __fsub_##suffix, (float x, float y), directed_sum<Way>(x, -y))             \
    HS_DIRECTED_AS(way, __fmul_##suffix, (float x, float y), directed<Way>(double(x) * y))         \
    HS_DIRECTED_AS(way, __fdiv_##suffix, (float x, float y), directed<Way>(double(x) / y))         \
    HS_DIRECTED_AS(way, __frcp_##suffix, (float x), directed<Way>(1.0 / x))                        \
    HS_DIRECTED_AS(way, __fsqrt_##suffix, (float x), directed<Way>(sqrt(double(x))))               \
    HS_DIRECTED_AS(way, __fmaf_##suffix, (float x, float y, float z),                              \
                   directed_sum<Way>(double(x) * y, z))
HS_DIRECTED(rd, 'd')
HS_DIRECTED(ru, 'u')
HS_DIRECTED(rz, 'z')
#undef HS_DIRECTED_AS
#undef HS_DIRECTED
