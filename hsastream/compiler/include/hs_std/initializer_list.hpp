// <initializer_list> for hiprtc. The compiler fills in the two members.
#pragma once

namespace std {
template <class _T> class initializer_list {
    const _T *__first = nullptr;
    size_t __count = 0;

  public:
    typedef _T value_type;
    typedef const _T &reference, &const_reference, *iterator, *const_iterator;
    typedef size_t size_type;

    constexpr initializer_list() noexcept {}
    constexpr size_t size() const noexcept { return __count; }
    constexpr const _T *begin() const noexcept { return __first; }
    constexpr const _T *end() const noexcept { return __first + __count; }
};
} // namespace std
