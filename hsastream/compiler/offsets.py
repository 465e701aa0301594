"""C++ that asks whether a struct's members lie where their types alone would put them.

An `alignas` can move a member into padding, and change nothing else. Where there is room for that,
a structured binding gives each member's address. A binding that fails is an error that nothing can
catch, so none is tried on a struct with a base class or an unnamed member type.
"""

_MOST_BOUND = 32


def _binder(count: int) -> str:
    names = ", ".join(f"m{index}" for index in range(count))
    body = f"auto& [{names}] = both.value; return follow(both.bytes, 0, {names}) ? KEPT : MOVED;"
    return _overload(count, body)


def _overload(count: int, body: str) -> str:
    """Empty braces initialise one member each, even an array."""
    return (
        f"template <class T, class = decltype(T{{{'{}, ' * count}}})>\n"
        f"HS_PROBE verdict compare(overlay<T>& both, rank<{count}>) {{ {body} }}\n"
    )


# Part of the probe's preamble. `indices` has one for each initialiser that the struct takes.
SOURCE = (
    """
enum verdict { KEPT, MOVED, UNKNOWN };
// NVRTC keeps a typedef's alignment in a template's argument, for all later uses of the plain type.
template <class T> struct alignment {
    static const unsigned long most = sizeof(T) & (0 - sizeof(T));
    static const unsigned long value = most && most < alignof(T) ? most : alignof(T);
};
template <class T> HS_PROBE unsigned long place(unsigned long end) {
    return (end + alignment<T>::value - 1) / alignment<T>::value * alignment<T>::value;
}
template <int N> struct rank : rank<N - 1> {};
template <> struct rank<0> {};
template <class T> union overlay { char bytes[sizeof(T)]; T value; };
#ifdef __CUDACC_RTC__
template <class T> extern __device__ overlay<T> declared;  // NVRTC gives a local one no addresses
#endif
HS_PROBE bool follow(const char*, unsigned long) { return true; }
template <class M, class... Rest>
HS_PROBE bool follow(const char* bytes, unsigned long end, const M& first, const Rest&... rest) {
    const unsigned long start = place<M>(end);
    return (const volatile void*)__builtin_addressof(first) == (const volatile void*)(bytes + start)
        && follow(bytes, start + sizeof(M), rest...);
}
template <class T> HS_PROBE verdict compare(overlay<T>&, rank<0>) { return UNKNOWN; }
"""
    + "".join(map(_binder, range(1, _MOST_BOUND + 1)))
    + _overload(_MOST_BOUND + 1, "return (void)both, UNKNOWN;")
    + """
HS_PROBE bool mentions(const char* text, const char* word) {
    for (; *text; text++)
        for (int at = 0; text[at] == word[at]; at++)
            if (!word[at + 1]) return true;
    return false;
}
template <class T> HS_PROBE bool lacks_name() {
    const char* text = __PRETTY_FUNCTION__;
    return mentions(text, "unnamed") || mentions(text, "anonymous u") ||
        mentions(text, "anonymous s") || mentions(text, "anonymous c");
}
struct survey { unsigned long end; bool loose, movable, unbindable; };
template <class Whole> struct surveyor {
    survey* found;
    template <class T, class = decltype(T())> HS_PROBE operator T() const {
        const unsigned long start = place<T>(found->end);
        found->movable |= found->loose && start != found->end;
        found->loose |= start % alignof(Whole) != 0;
        found->end = start + sizeof(T);
        if constexpr (__is_class(T) || __is_union(T))
            found->unbindable |= __is_base_of(T, Whole) || lacks_name<T>();
        return T();
    }
};
template <class T, unsigned... I> HS_PROBE survey survey_of() {
    survey found{};
    if constexpr (sizeof...(I) > 0) (void)T{surveyor<T>{&found + 0 * I}...};
    found.movable |= found.loose && found.end != sizeof(T);
    return found;
}
template <class T, unsigned... I> HS_PROBE verdict offsets(indices<I...>) {
    if constexpr (!survey_of<T, I...>().movable) return KEPT;
    else if constexpr (survey_of<T, I...>().unbindable || !__is_trivially_copyable(T))
        return UNKNOWN;
    else {
#ifdef __CUDACC_RTC__
        overlay<T>& both = declared<T>;
#else
        overlay<T> both{};
#endif
        return compare(both, rank<"""
    + f"{_MOST_BOUND + 2}>());\n    }}\n}}\n"
)
# After the preamble, this stops all bindings. A flexible array member shows only when one fails.
WITHOUT_BINDINGS = f"""namespace hs_probe {{ template <class T>
#ifdef __CUDACC_RTC__
__device__
#endif
constexpr verdict compare(overlay<T>&, rank<{_MOST_BOUND + 2}>) {{ return UNKNOWN; }} }}
"""


def binding_failed(error: Exception) -> bool:
    """Whether a compile may succeed with `WITHOUT_BINDINGS`."""
    return any(f"hs_probe::{name}" in str(error) for name in ("compare", "follow"))
