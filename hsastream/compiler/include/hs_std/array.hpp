// <array> for hiprtc and NVRTC, without reverse iterators, ordering and `at`.
#pragma once
#include <hs_std/utility.hpp>

#define HS_ACCESS(Result, signature, value)                                                        \
    __device__ constexpr Result signature noexcept { return value; }                               \
    __device__ constexpr const Result signature const noexcept { return value; }

namespace std {
template <class _T, size_t _N> struct array {
    typedef _T value_type, &reference, *pointer, *iterator;
    typedef const _T &const_reference, *const_pointer, *const_iterator;
    typedef size_t size_type;
    typedef ptrdiff_t difference_type;
    _T __elements[_N ? _N : 1];

    HS_ACCESS(_T &, operator[](size_t __i), __elements[__i])
    HS_ACCESS(_T &, front(), __elements[0])
    HS_ACCESS(_T &, back(), __elements[_N - 1])
    HS_ACCESS(_T *, data(), __elements)
    HS_ACCESS(_T *, begin(), __elements)
    HS_ACCESS(_T *, end(), __elements + _N)
    __device__ constexpr const _T *cbegin() const noexcept { return begin(); }
    __device__ constexpr const _T *cend() const noexcept { return end(); }
    __device__ constexpr size_t size() const noexcept { return _N; }
    __device__ constexpr size_t max_size() const noexcept { return _N; }
    __device__ constexpr bool empty() const noexcept { return _N == 0; }
    __device__ constexpr void fill(const _T &__value) {
        for (_T &__element : *this)
            __element = __value;
    }
    __device__ constexpr void swap(array &__other) { std::swap(__elements, __other.__elements); }
    __device__ constexpr bool operator==(const array &__other) const {
        for (size_t __i = 0; __i != _N; __i++)
            if (!(__elements[__i] == __other[__i])) return false;
        return true;
    }
    __device__ constexpr bool operator!=(const array &__other) const { return !(*this == __other); }
};
template <class _T, class... _U> array(_T, _U...) -> array<_T, 1 + sizeof...(_U)>;
} // namespace std

#undef HS_ACCESS
