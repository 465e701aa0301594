// The little of <algorithm> that kernels use, for hiprtc and NVRTC.
#pragma once
#include <initializer_list>

namespace std {
#define HS_EXTREME(name, left, right)                                                              \
    template <class T> __device__ constexpr const T &name(const T &a, const T &b) {                \
        return left < right ? b : a;                                                               \
    }                                                                                              \
    template <class T, class Less>                                                                 \
    __device__ constexpr const T &name(const T &a, const T &b, Less less) {                        \
        return less(left, right) ? b : a;                                                          \
    }                                                                                              \
    template <class T, class... Less>                                                              \
    __device__ constexpr T name(initializer_list<T> values, Less... less) {                        \
        const T *best = values.begin();                                                            \
        for (const T &value : values)                                                              \
            best = &std::name(*best, value, less...);                                              \
        return *best;                                                                              \
    }
HS_EXTREME(min, b, a)
HS_EXTREME(max, a, b)
#undef HS_EXTREME
template <class T>
__device__ constexpr const T &clamp(const T &value, const T &low, const T &high) {
    return value < low ? low : high < value ? high : value;
}
} // namespace std
