// Vector types, laid out as in CUDA, with HIP's element-wise operators.
#pragma once
#include "traits.hpp"

namespace hs_cpu {
template <class V> struct vector {};
template <class T, int Size> struct vector_of {
    using element = T;
    static constexpr int size = Size;
};
template <class V> using element = typename vector<V>::element;
template <class V> HS_INLINE element<V> &at(V &v, int i) { return ((element<V> *)&v)[i]; }
} // namespace hs_cpu

#define HS_VECTOR(V, T, size, alignment, parameters, ...)                                          \
    struct alignas(alignment) V {                                                                  \
        T __VA_ARGS__;                                                                             \
    };                                                                                             \
    template <> struct hs_cpu::vector<V> : hs_cpu::vector_of<T, size> {};                          \
    constexpr V make_##V parameters { return {__VA_ARGS__}; }
#define HS_VECTORS(name, T)                                                                        \
    HS_VECTOR(name##1, T, 1, sizeof(T), (T x), x)                                                  \
    HS_VECTOR(name##2, T, 2, 2 * sizeof(T), (T x, T y), x, y)                                      \
    HS_VECTOR(name##3, T, 3, sizeof(T), (T x, T y, T z), x, y, z)                                  \
    HS_VECTOR(name##4, T, 4, sizeof(T) < 4 ? 4 * sizeof(T) : 16, (T x, T y, T z, T w), x, y, z, w)

HS_VECTORS(char, signed char)
HS_VECTORS(uchar, unsigned char)
HS_VECTORS(short, short)
HS_VECTORS(ushort, unsigned short)
HS_VECTORS(int, int)
HS_VECTORS(uint, unsigned)
HS_VECTORS(long, long)
HS_VECTORS(ulong, unsigned long)
HS_VECTORS(longlong, long long)
HS_VECTORS(ulonglong, unsigned long long)
HS_VECTORS(float, float)
HS_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

// Templates, so that CUDA source which defines its own operators gets those. Ours name each
// other as templates, so that they never call the source's.
#define HS_VECTOR_OPERATOR(op)                                                                     \
    template <class V, class = hs_cpu::element<V>> HS_INLINE V &operator op##=(V & a, V b) {       \
        for (int i = 0; i < hs_cpu::vector<V>::size; i++)                                          \
            hs_cpu::at(a, i) op## = hs_cpu::at(b, i);                                              \
        return a;                                                                                  \
    }                                                                                              \
    template <class V> HS_INLINE V &operator op##=(V & a, hs_cpu::element<V> b) {                  \
        for (int i = 0; i < hs_cpu::vector<V>::size; i++)                                          \
            hs_cpu::at(a, i) op## = b;                                                             \
        return a;                                                                                  \
    }                                                                                              \
    template <class V, class = hs_cpu::element<V>> HS_INLINE V operator op(V a, V b) {             \
        return operator op##= <V>(a, b);                                                           \
    }                                                                                              \
    template <class V> HS_INLINE V operator op(V a, hs_cpu::element<V> b) {                        \
        return operator op##= <V>(a, b);                                                           \
    }                                                                                              \
    template <class V> HS_INLINE V operator op(hs_cpu::element<V> a, V b) {                        \
        for (int i = 0; i < hs_cpu::vector<V>::size; i++)                                          \
            hs_cpu::at(b, i) = a op hs_cpu::at(b, i);                                              \
        return b;                                                                                  \
    }

HS_VECTOR_OPERATOR(+)
HS_VECTOR_OPERATOR(-)
HS_VECTOR_OPERATOR(*)
HS_VECTOR_OPERATOR(/)

template <class V, class T = hs_cpu::element<V>> HS_INLINE V operator-(V a) {
    return operator* <V>(a, T(-1));
}
template <class V, class = hs_cpu::element<V>> HS_INLINE bool operator==(V a, V b) {
    for (int i = 0; i < hs_cpu::vector<V>::size; i++)
        if (hs_cpu::at(a, i) != hs_cpu::at(b, i)) return false;
    return true;
}
template <class V, class = hs_cpu::element<V>> HS_INLINE bool operator!=(V a, V b) {
    return !(a == b);
}
