"""Asks the compiler for a kernel's parameter types, which binaries do not record.

`type_expression` is a C++ type whose mangled name spells each parameter with the size of what it
points at. Enumerations become their underlying types.

An aggregate's fields are found by initialising it, in a constant expression, from objects that note
what they are converted to. Where that fails, or does not account for its size (bit-fields,
packing) or its offsets, it has no known fields. Nor has a union, or a class with constructors
other than a complex number.

A constant cannot hold a type, but it can hold the address of a function whose name does. That is
how a struct parameter's pointer fields are each spelled as a parameter would be.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from hsastream.compiler import offsets
from hsastream.compiler.ctype import CType, Field, element_sizes, parse_type
from hsastream.compiler.demangle import (
    demangle,
    demangle_type,
    split_function,
    split_outside_brackets,
)

# Their headers define hundreds of variables, and many are private.
_LIBRARIES = ("std", "cuda", "cub", "thrust", "nv", "nvcuda", "cooperative_groups")
_PARAMETER, _FIELD = "hs_probe::param<", "hs_probe::field<"
_RUNS = re.compile(r"(?<=E[IJ])(?:Ly\d{5,}E)+")  # mangled
_ANY_POINTER = parse_type("void*")  # in a struct that is itself pointed at

PREAMBLE = """
#line 1 "<hsastream probe>"
#ifdef __HIPCC_RTC__
template <class, unsigned> struct HIP_vector_type;
#endif
#ifdef __CUDACC_RTC__
#define HS_PROBE __device__ constexpr
#else
#define HS_PROBE constexpr
#endif
namespace hs_probe {
template <class... P> struct list {};
template <class T, unsigned long Size, unsigned long long... Runs> struct param {};
template <class T, bool = __is_enum(T)> struct plain { typedef T type; };
template <class T> struct plain<T, true> { typedef __underlying_type(T) type; };
template <class T, class = void> struct size { static const unsigned long value = 0; };
template <class T> struct size<T, decltype(void(sizeof(T)))> {
    static const unsigned long value = sizeof(T);
};
template <class T> struct describe;
template <class P, class T, bool Deep, class = void> struct detail {
    typedef param<P, size<T>::value> type;
};
#if __cplusplus >= 201703L
template <unsigned... I> struct indices {
    typedef indices<I..., (sizeof...(I) + I)...> even;
    typedef indices<I..., (sizeof...(I) + I)..., 2 * sizeof...(I)> odd;
};
template <unsigned N, bool = N % 2> struct upto { typedef typename upto<N / 2>::type::even type; };
template <unsigned N> struct upto<N, true> { typedef typename upto<N / 2>::type::odd type; };
template <> struct upto<0, false> { typedef indices<> type; };
template <class T, class = void> struct complex { static const bool value = false; };
#define HS_COMPLEX(T) template <template <class> class C> \\
    struct complex<C<T>, decltype(void(((C<T>*)0)->real() + ((C<T>*)0)->imag()))> { \\
        static const bool value = sizeof(C<T>) == 2 * sizeof(T) && !__is_aggregate(C<T>); \\
        typedef T part; \\
    };
HS_COMPLEX(float) HS_COMPLEX(double)
#undef HS_COMPLEX
template <class T> struct number {
    static const int kind = complex<T>::value ? 'f' : 0, lanes = complex<T>::value ? 2 : 1;
};
template <class T> struct number<const T> : number<T> {};
template <class T> struct number<volatile T> : number<T> {};
template <class T> struct number<const volatile T> : number<T> {};
template <class T> struct number<T*> { static const int kind = 'n', lanes = 1; };
#define HS_NUMBER(T, K) template <> struct number<T> { static const int kind = K, lanes = 1; };
HS_NUMBER(bool, 'b') HS_NUMBER(char, 'n') HS_NUMBER(float, 'f') HS_NUMBER(double, 'f')
HS_NUMBER(signed char, 'i') HS_NUMBER(unsigned char, 'u') HS_NUMBER(short, 'i')
HS_NUMBER(unsigned short, 'u') HS_NUMBER(int, 'i') HS_NUMBER(unsigned, 'u') HS_NUMBER(long, 'i')
HS_NUMBER(unsigned long, 'u') HS_NUMBER(long long, 'i') HS_NUMBER(unsigned long long, 'u')
#undef HS_NUMBER
template <class T, bool = complex<T>::value> struct lane { typedef T type; };
template <class T> struct lane<T, true> { typedef typename complex<T>::part type; };
#ifdef __HIPCC_RTC__
template <class T, unsigned N> struct lane<HIP_vector_type<T, N>, false> { typedef T type; };
template <class T, unsigned N> struct number<HIP_vector_type<T, N>> {
    static const int kind = number<T>::kind, lanes = N;
};
#endif
template <class T> HS_PROBE unsigned long long identity() {
    unsigned long long hash = 0;
    for (const char* text = __PRETTY_FUNCTION__; *text; text++) hash = hash * 1099511628211 + *text;
    return hash;
}
// Addresses of functions cannot be compared in every compiler's constants, but these numbers can.
template <class T> struct pointer { static const unsigned long long id = 0; };
template <class T> struct pointer<T*> { static const unsigned long long id = identity<T>() | 1; };
template <class Param> struct field { static HS_PROBE void f() {} };
template <class Param, void (*... Fields)()> struct with {};
HS_OFFSETS
struct layout {
    unsigned long long end, count, runs[128];
    unsigned long long pointers, ids[128];  // its distinct types of pointer, if it is `Deep`
    void (*fields[128])();
};
template <class T> HS_PROBE unsigned long long index_of(layout& found) {
    for (unsigned long long index = 0; index < found.pointers; index++)
        if (found.ids[index] == pointer<T>::id) return index;
    found.ids[found.pointers] = pointer<T>::id;
    found.fields[found.pointers] = &field<typename describe<T>::type>::f;
    return found.pointers++;
}
HS_PROBE void add_opaque(layout& found, unsigned long long start, unsigned long long bytes) {
    if (bytes < 65536) found.runs[found.count++] = start << 40 | bytes << 16 | 'o' << 8;
}
template <class T, bool Deep> HS_PROBE void add(layout& found);
template <bool Deep> struct member {
    layout* found;
    template <class T, class = decltype(T())> HS_PROBE operator T() const {
        add<T, Deep>(*found);
        return T();
    }
};
template <class T, class I, class = void> struct takes { static const bool value = false; };
template <class T, unsigned... I>
struct takes<T, indices<I...>, decltype(void(T{member<false>{(layout*)0 + 0 * I}...}))> {
    static const bool value = true;
};
template <class T, unsigned Low, unsigned High> HS_PROBE unsigned members() {
    constexpr unsigned middle = (Low + High + 1) / 2;
    if constexpr (Low == High) return Low;
    else if constexpr (takes<T, typename upto<middle>::type>::value)
        return members<T, middle, High>();
    else return members<T, Low, middle - 1>();
}
template <class T, bool Deep, unsigned... I> HS_PROBE void visit(layout& found, indices<I...>) {
    if constexpr (sizeof...(I) > 0) (void)T{member<Deep>{&found + 0 * I}...};
}
template <class T, bool Deep> HS_PROBE void add(layout& found) {
    const unsigned long long start = place<T>(found.end);
    const unsigned long long kind = __is_enum(T) ? 'n' : number<T>::kind;
    if constexpr (__is_enum(T) || number<T>::kind != 0) {
        const unsigned long long width = sizeof(typename lane<T>::type);
        unsigned long long code = pointer<T>::id ? 'p' << 8 : kind << 8 | width;
        if constexpr (Deep && pointer<T>::id != 0) code |= index_of<T>(found);
        const unsigned long long last = found.count ? found.runs[found.count - 1] : 0;
        const unsigned long long next = (last >> 40 & 0xffff) + (last >> 16 & 0xffffff) * width;
        if ((last & 0xffff) != code || next != start)
            found.runs[found.count++] = start << 40 | code;
        found.runs[found.count - 1] += number<T>::lanes << 16;
    } else if constexpr (__is_class(T) && __is_aggregate(T) && sizeof(T) < 65536) {
        const unsigned long long count = found.count, last = count ? found.runs[count - 1] : 0;
        found.end = start;
        constexpr unsigned most = sizeof(T) < 128 ? sizeof(T) : 128;
        typedef typename upto<members<T, 0, most>()>::type each;
        visit<T, Deep>(found, each());
        const verdict places = offsets<T>(each());
        if (place<T>(found.end) != start + sizeof(T) || places == MOVED) {
            found.count = count;
            if (count) found.runs[count - 1] = last;
            if (!__is_empty(T)) add_opaque(found, start, sizeof(T));
        } else if (places == UNKNOWN) {
            add_opaque(found, start, 0);  // an `alignas` may have moved members into the padding
        }
    } else {
        add_opaque(found, start, sizeof(T));
    }
    found.end = start + sizeof(T);
}
template <class T, bool Deep> HS_PROBE layout layout_of() {
    layout found{};
    add<T, Deep>(found);
    return found;
}
template <class P, class T, bool Deep, unsigned... I>
HS_PROBE param<P, sizeof(T), layout_of<T, Deep>().runs[I]...> spell(indices<I...>) { return {}; }
template <class Param, class T, unsigned... I>
HS_PROBE with<Param, layout_of<T, true>().fields[I]...> extend(indices<I...>) { return {}; }
template <class Param, class T, unsigned Pointers> struct extended {
    typedef decltype(extend<Param, T>(typename upto<Pointers>::type())) type;
};
template <class Param, class T> struct extended<Param, T, 0> { typedef Param type; };
template <bool> struct when {};
template <> struct when<true> { typedef void type; };
template <class T, class = void> struct whole {};
template <class T>
struct whole<T, typename when<(__is_class(T) || __is_enum(T)) && (size<T>::value > 0)>::type> {
    typedef T type;
};
template <class P, class T, bool Deep>
struct detail<P, T, Deep,
              typename when<(layout_of<typename whole<T>::type, Deep>().count > 0)>::type> {
    typedef decltype(spell<P, T, Deep>(typename upto<layout_of<T, Deep>().count>::type())) runs;
    typedef typename extended<runs, T, layout_of<T, Deep>().pointers>::type type;
};
#endif
#undef HS_PROBE
template <class T>
struct describe : detail<typename plain<T>::type, typename plain<T>::type, true> {};
template <class T> struct describe<T*> : detail<T*, T, false> {};
template <class T> struct describe<const T*> : detail<const T*, T, false> {};
template <class T> struct item { typedef T type; };
template <class T, decltype(sizeof 0) N> struct item<T[N]> : item<T> {};
template <class F> struct of;
template <class... A> struct of<void (*)(A...)> {
    typedef list<typename describe<A>::type...> hs_type;  // used where the user's macros apply
};
template <class T> struct hs_variable : of<void (*)(typename item<T>::type*)> {};
#if __cpp_noexcept_function_type
template <class... A> struct of<void (*)(A...) noexcept> : of<void (*)(A...)> {};
#endif
}
""".replace("HS_OFFSETS", offsets.SOURCE)


def function_expression(symbol: str) -> str:
    """C++ for the address of the kernel with this linker name."""
    name, parameters = split_function(symbol)
    address = "&" + _as_source(name)
    # Overloads need their parameters. A template's may be spelled in terms that only it can see.
    if parameters is None or name.endswith(">"):
        return address
    parameters = parameters.replace("(anonymous namespace)::", "")
    return f"static_cast<void (*)({parameters})>({address})"


def type_expression(symbol: str) -> str:
    name, parameters = split_function(symbol)
    if parameters is None or name.endswith(">") or not _spellable(parameters):
        return f"hs_probe::of<decltype(&{_as_source(name)})>::hs_type"
    return f"hs_probe::of<void (*)({parameters.replace('(anonymous namespace)::', '')})>::hs_type"


def is_nameable(variable: str) -> bool:
    """False for a function's static, what the compiler made, and the constants of a library."""
    name = demangle(variable).replace("(anonymous namespace)::", "")
    if name.partition("::")[0] in _LIBRARIES and "::" in name:
        return False
    return re.fullmatch(r"(?!_[_A-Z])\w+(<[^()]*>|::\w+)*", name) is not None


def variable_expression(symbol: str) -> str:
    """A `type_expression` for one parameter, which points at the items of this variable."""
    name = demangle(symbol).replace("(anonymous namespace)::", "")
    return f"hs_probe::hs_variable<decltype(::{name})>::hs_type"


def _as_source(name: str) -> str:
    """A plain name as C++ would spell it: `apply<&twice>` for `apply<&(twice(float))>`."""
    name = name.replace("(anonymous namespace)::", "")
    for found in reversed(list(re.finditer(r"(?:<|, )&\(", name))):
        start, depth = found.end() - 2, 0
        for end in range(start + 1, len(name)):
            depth += (name[end] == "(") - (name[end] == ")")
            if depth == 0:
                break
        function = split_outside_brackets(name[start + 2 : end].partition("(")[0], " ")[-1]
        name = f"{name[:start]}&{function}{name[end + 1 :]}"
    return name


def _spellable(parameters: str) -> bool:
    """Whether the demangler's words for these types are also C++."""
    words = parameters.replace("*", " ").replace(",", " ").split()
    return "half" not in words and "__vector(" not in parameters


def abridge(mangled: str) -> tuple[str, list[list[int]]]:
    """Takes out each list of runs, and leaves its index. The demangler refuses over 1,024 bytes."""
    lists: list[list[int]] = []

    def take(found: re.Match[str]) -> str:
        lists.append([int(run) for run in re.findall(r"\d+", found[0])])
        return f"Ly{len(lists) - 1}E"

    return _RUNS.sub(take, mangled), lists


def read_probe(mangled: str) -> tuple[CType, ...] | None:
    """The types in any mangled name that holds a `type_expression`."""
    mangled, lists = abridge(mangled)
    text = demangle_type(mangled) or ""
    if "hs_probe::list<" not in text:
        return None
    parameters = re.split(rf"(?<!{_FIELD}){_PARAMETER}", text)[1:]
    return tuple(_read_parameter(each, lists) for each in parameters)


def _read_parameter(text: str, lists: list[list[int]]) -> CType:
    """Takes what follows a `param<`. The types of its pointer fields come after its own."""
    own, *fields = text.split(_FIELD + _PARAMETER)
    spelling = split_outside_brackets(own, ",")[0]
    size, *listed = map(int, re.findall(r"\d+", own[len(spelling) :].partition(">")[0]))
    targets = [_read_parameter(each, lists) for each in fields] or [_ANY_POINTER]
    runs = lists[listed[0]] if listed else []
    members = tuple(field for run in runs for field in _fields(run, targets))
    ctype = replace(parse_type(spelling, size or None), members=members)
    if size and ctype.dtype and size not in element_sizes(ctype):
        return replace(ctype, dtype=None, lanes=1)  # the user's own `float16`, say
    return ctype


def _fields(run: int, targets: Sequence[CType]) -> list[Field]:
    """A run of like fields is an offset of 16 bits, a count of 24, a kind of 8 and a size of 8.

    Pointers have the index of their type in place of a size.
    """
    offset, count = run >> 40 & 0xFFFF, run >> 16 & 0xFFFFFF
    kind, size, target = chr(run >> 8 & 0xFF), run & 0xFF, None
    if kind == "o":  # the count is of its bytes
        return [Field(offset, kind, count)]
    if kind == "p":
        kind, size, target = "n", 8, targets[size]
    return [Field(offset + index * size, kind, size, target) for index in range(count)]
