// Of <ranges>, the access to an array or a container, for hiprtc and NVRTC. There are no views.
#pragma once

#define HS_ACCESS(name, of_array)                                                                  \
    template <class _T, size_t _N> __device__ constexpr auto name(_T(&__range)[_N]) {              \
        return of_array;                                                                           \
    }                                                                                              \
    template <class _R> __device__ constexpr auto name(_R &&__range) -> decltype(__range.name()) { \
        return __range.name();                                                                     \
    }

namespace std::ranges {
HS_ACCESS(begin, __range + 0)
HS_ACCESS(end, __range + _N)
HS_ACCESS(data, __range + 0)
HS_ACCESS(size, _N)
HS_ACCESS(empty, false)
} // namespace std::ranges

#undef HS_ACCESS
