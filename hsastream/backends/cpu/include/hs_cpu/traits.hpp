// The little that we need of <type_traits> and <bit>.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define HS_INLINE static inline __attribute__((always_inline))

namespace hs_cpu {

template <bool Condition, class T = void> struct enable {};
template <class T> struct enable<true, T> {
    using type = T;
};
template <bool Condition, class T = void> using only_if = typename enable<Condition, T>::type;

// Keeps a parameter out of deduction, so that its argument is converted.
template <class T> using converted = only_if<true, T>;

template <class To, class From> HS_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace hs_cpu
