// <utility> for hiprtc and NVRTC.
#pragma once
#include <hs_std/type_traits.hpp>

namespace std {
#ifndef __CUDACC_RTC__ // which has these built in
template <class _T> constexpr remove_reference_t<_T> &&move(_T &&__x) noexcept {
    return static_cast<remove_reference_t<_T> &&>(__x);
}
template <class _T> constexpr _T &&forward(remove_reference_t<_T> &__x) noexcept {
    return static_cast<_T &&>(__x);
}
template <class _T> constexpr _T &&forward(remove_reference_t<_T> &&__x) noexcept {
    return static_cast<_T &&>(__x);
}
#endif
template <class _T> __device__ constexpr const _T &as_const(_T &__x) noexcept { return __x; }
template <class _T, class _U = _T> __device__ constexpr _T exchange(_T &__x, _U &&__next) {
    _T __old = std::move(__x);
    __x = std::forward<_U>(__next);
    return __old;
}
template <class _T> __device__ constexpr void swap(_T &__a, _T &__b) {
    __b = std::exchange(__a, std::move(__b));
}
template <class _T, size_t _N> __device__ constexpr void swap(_T (&__a)[_N], _T (&__b)[_N]) {
    for (size_t __i = 0; __i < _N; __i++)
        swap(__a[__i], __b[__i]);
}

template <class _T, class _U> struct pair {
    typedef _T first_type;
    typedef _U second_type;
    _T first;
    _U second;

    __device__ constexpr pair() : first(), second() {}
    __device__ constexpr pair(const _T &__a, const _U &__b) : first(__a), second(__b) {}
    template <class _V, class _W>
    __device__ constexpr pair(const pair<_V, _W> &__other)
        : first(__other.first), second(__other.second) {}
};
template <class _T, class _U> __device__ constexpr pair<_T, _U> make_pair(_T __a, _U __b) {
    return {__a, __b};
}
#define HS_COMPARE(op, result)                                                                     \
    template <class _T, class _U>                                                                  \
    __device__ constexpr bool operator op(const pair<_T, _U> &__a, const pair<_T, _U> &__b) {      \
        return result;                                                                             \
    }
HS_COMPARE(==, __a.first == __b.first && __a.second == __b.second)
HS_COMPARE(<, __a.first < __b.first || (!(__b.first < __a.first) && __a.second < __b.second))
HS_COMPARE(!=, !(__a == __b))
HS_COMPARE(>, __b < __a)
HS_COMPARE(<=, !(__b < __a))
HS_COMPARE(>=, !(__a < __b))
#undef HS_COMPARE

template <class _T, _T... _I> struct integer_sequence {
    typedef _T value_type;
    __device__ static constexpr size_t size() noexcept { return sizeof...(_I); }
};
template <class _T, size_t _N, _T... _I>
struct __count_to : __count_to<_T, _N - 1, _T(_N - 1), _I...> {};
template <class _T, _T... _I>
struct __count_to<_T, 0, _I...> : __type_is<integer_sequence<_T, _I...>> {};
template <class _T, _T _N> using make_integer_sequence = typename __count_to<_T, _N>::type;
template <size_t... _I> using index_sequence = integer_sequence<size_t, _I...>;
template <size_t _N> using make_index_sequence = make_integer_sequence<size_t, _N>;
template <class... _T> using index_sequence_for = make_index_sequence<sizeof...(_T)>;
} // namespace std
