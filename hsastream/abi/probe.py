"""Asks the compiler for a kernel's parameter types, which binaries do not record.

`type_expression` is a C++ type whose mangled name spells each parameter with the size of what it
points at. Enumerations become their underlying types.
"""

from hsastream.abi.ctype import CType, parse_type
from hsastream.abi.demangle import demangle_type, split_function, split_outside_brackets

PREAMBLE = """
#line 1 "<hsastream probe>"
namespace hs_probe {
template <class... P> struct list {};
template <class T, unsigned long Size> struct param {};
template <class T, bool = __is_enum(T)> struct plain { typedef T type; };
template <class T> struct plain<T, true> { typedef __underlying_type(T) type; };
template <class T, class = void> struct size { static const unsigned long value = 0; };
template <class T> struct size<T, decltype(void(sizeof(T)))> {
    static const unsigned long value = sizeof(T);
};
template <class T> struct describe { typedef param<typename plain<T>::type, sizeof(T)> type; };
template <class T> struct describe<T*> { typedef param<T*, size<T>::value> type; };
template <class F> struct of;
template <class... A> struct of<void (*)(A...)> {
    typedef list<typename describe<A>::type...> type;
};
#if __cpp_noexcept_function_type
template <class... A> struct of<void (*)(A...) noexcept> : of<void (*)(A...)> {};
#endif
}
"""


def function_expression(symbol: str) -> str:
    """C++ for the address of the kernel with this linker name."""
    name, parameters = split_function(symbol)
    address = "&" + name.replace("(anonymous namespace)::", "")
    # Overloads need their parameters. A template's may be spelled in terms that only it can see.
    if parameters is None or name.endswith(">"):
        return address
    parameters = parameters.replace("(anonymous namespace)::", "")
    return f"static_cast<void (*)({parameters})>({address})"


def type_expression(symbol: str) -> str:
    name, parameters = split_function(symbol)
    if parameters is None or name.endswith(">") or not _spellable(parameters):
        return f"hs_probe::of<decltype(&{name.replace('(anonymous namespace)::', '')})>::type"
    return f"hs_probe::of<void (*)({parameters.replace('(anonymous namespace)::', '')})>::type"


def _spellable(parameters: str) -> bool:
    """Whether the demangler's words for these types are also C++."""
    words = parameters.replace("*", " ").replace(",", " ").split()
    return "half" not in words and "__vector(" not in parameters


def read_probe(mangled: str) -> tuple[CType, ...] | None:
    """The types in any mangled name that holds a `type_expression`."""
    text = demangle_type(mangled) or ""
    if "hs_probe::list<" not in text:
        return None
    types = []
    for rest in text.split("hs_probe::param<")[1:]:
        spelling, size = split_outside_brackets(rest, ",")[:2]
        types.append(parse_type(spelling, int(size.partition("u")[0]) or None))
    return tuple(types)
