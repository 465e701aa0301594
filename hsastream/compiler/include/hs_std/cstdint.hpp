// What <stdint.h> has beyond the types of exact width, for hiprtc and NVRTC.
#pragma once

typedef int8_t int_least8_t;
typedef int16_t int_least16_t;
typedef int32_t int_least32_t;
typedef int64_t int_least64_t;
typedef uint8_t uint_least8_t;
typedef uint16_t uint_least16_t;
typedef uint32_t uint_least32_t;
typedef uint64_t uint_least64_t;
typedef int64_t intmax_t;
typedef uint64_t uintmax_t;
// libcu++ declares these too, at their least widths. Elsewhere they are as wide as glibc's.
#if defined(__CUDACC_RTC__) && __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstdint>
#else
typedef int8_t int_fast8_t;
typedef int64_t int_fast16_t, int_fast32_t, int_fast64_t;
typedef uint8_t uint_fast8_t;
typedef uint64_t uint_fast16_t, uint_fast32_t, uint_fast64_t;
#define INT8_C(value) value
#define INT16_C(value) value
#define INT32_C(value) value
#define INT64_C(value) value##LL
#define INTMAX_C(value) value##LL
#define UINT8_C(value) value
#define UINT16_C(value) value
#define UINT32_C(value) value##U
#define UINT64_C(value) value##ULL
#define UINTMAX_C(value) value##ULL
#define INTMAX_MAX INT64_MAX
#define INTMAX_MIN INT64_MIN
#define UINTMAX_MAX UINT64_MAX
#endif

#define PRId32 "d"
#define PRId64 "lld"
#define PRIi32 "i"
#define PRIi64 "lli"
#define PRIu32 "u"
#define PRIu64 "llu"
#define PRIx32 "x"
#define PRIx64 "llx"

namespace std {
using ::int_fast8_t, ::int_fast16_t, ::int_fast32_t, ::int_fast64_t;
using ::int_least8_t, ::int_least16_t, ::int_least32_t, ::int_least64_t;
using ::intmax_t, ::uintmax_t;
using ::uint_fast8_t, ::uint_fast16_t, ::uint_fast32_t, ::uint_fast64_t;
using ::uint_least8_t, ::uint_least16_t, ::uint_least32_t, ::uint_least64_t;
} // namespace std
