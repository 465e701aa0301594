// <type_traits> for hiprtc and NVRTC. Names are reserved ones, because the user's macros come
// first.
#pragma once

namespace std {
#if defined(__HIPCC_RTC__) && HIP_VERSION_MAJOR < 7
// These releases have a few traits built in, which do not see through const and volatile.
#define HS_BUILT_IN_TRAITS
#else
template <class _T, _T _Value> struct integral_constant {
    static constexpr _T value = _Value;
    typedef _T value_type;
    typedef integral_constant type;
    __device__ constexpr operator _T() const { return _Value; }
    __device__ constexpr _T operator()() const { return _Value; }
};
template <bool _Value> using bool_constant = integral_constant<bool, _Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;
template <bool, class = void> struct enable_if {};
template <class _T> struct enable_if<true, _T> {
    typedef _T type;
};
template <class, class> struct is_same : false_type {};
template <class _T> struct is_same<_T, _T> : true_type {};
#endif

template <class...> using void_t = void;
template <class _T> struct __type_is {
    typedef _T type;
};
template <bool _If, class _T = void> using enable_if_t = typename enable_if<_If, _T>::type;
template <bool, class _T, class> struct conditional : __type_is<_T> {};
template <class _T, class _U> struct conditional<false, _T, _U> : __type_is<_U> {};
template <bool _If, class _T, class _U>
using conditional_t = typename conditional<_If, _T, _U>::type;
template <class _T, class _U> constexpr bool is_same_v = is_same<_T, _U>::value;
template <class _T, class... _U> constexpr bool __among = (is_same_v<_T, _U> || ...);

#define HS_ALIAS(name) template <class _T> using name##_t = typename name<_T>::type;
#define HS_CHANGE(name, ...)                                                                       \
    template <class _T> struct name : __type_is<__VA_ARGS__> {};                                   \
    HS_ALIAS(name)
#define HS_CHANGE_OF(name, pattern, result)                                                        \
    template <class _T> struct name<pattern> : __type_is<result> {};
#define HS_VALUE(name) template <class _T> constexpr bool name##_v = name<_T>::value;
#define HS_TRAIT(name, ...)                                                                        \
    template <class _T> struct name : bool_constant<(__VA_ARGS__)> {};                             \
    HS_VALUE(name)
#define HS_TRUE_OF(name, ...)                                                                      \
    template <class _T> struct name<__VA_ARGS__> : true_type {};
#define HS_RELATION(name, ...)                                                                     \
    template <class _T, class _U> struct name : bool_constant<(__VA_ARGS__)> {};                   \
    template <class _T, class _U> constexpr bool name##_v = name<_T, _U>::value;
#define HS_MAKING(name)                                                                            \
    template <class _T, class... _U> struct name : bool_constant<__##name(_T, _U...)> {};          \
    template <class _T, class... _U> constexpr bool name##_v = name<_T, _U...>::value;

template <class _T> __device__ __type_is<_T &> __with_lvalue(int);
template <class _T> __device__ __type_is<_T> __with_lvalue(long);
template <class _T> __device__ __type_is<_T &&> __with_rvalue(int);
template <class _T> __device__ __type_is<_T> __with_rvalue(long);

// clang-format off
HS_CHANGE(type_identity, _T)
HS_CHANGE(remove_const, _T) HS_CHANGE_OF(remove_const, const _T, _T)
HS_CHANGE(remove_volatile, _T) HS_CHANGE_OF(remove_volatile, volatile _T, _T)
HS_CHANGE(remove_cv, remove_const_t<remove_volatile_t<_T>>)
HS_CHANGE(remove_reference, _T)
HS_CHANGE_OF(remove_reference, _T &, _T) HS_CHANGE_OF(remove_reference, _T &&, _T)
HS_CHANGE(remove_cvref, remove_cv_t<remove_reference_t<_T>>)
HS_CHANGE(remove_pointer, _T)
HS_CHANGE_OF(remove_pointer, _T *, _T) HS_CHANGE_OF(remove_pointer, _T *const, _T)
HS_CHANGE_OF(remove_pointer, _T *volatile, _T) HS_CHANGE_OF(remove_pointer, _T *const volatile, _T)
HS_CHANGE(remove_extent, _T) HS_CHANGE_OF(remove_extent, _T[], _T)
template <class _T, size_t _N> struct remove_extent<_T[_N]> : __type_is<_T> {};
HS_CHANGE(remove_all_extents, _T) HS_CHANGE_OF(remove_all_extents, _T[], remove_all_extents_t<_T>)
template <class _T, size_t _N> struct remove_all_extents<_T[_N]> : remove_all_extents<_T> {};
HS_CHANGE(add_const, const _T) HS_CHANGE(add_volatile, volatile _T)
HS_CHANGE(add_cv, const volatile _T)
HS_CHANGE(add_pointer, remove_reference_t<_T> *)
HS_CHANGE(add_lvalue_reference, typename decltype(__with_lvalue<_T>(0))::type)
HS_CHANGE(add_rvalue_reference, typename decltype(__with_rvalue<_T>(0))::type)
template <class _T> __device__ add_rvalue_reference_t<_T> declval() noexcept;

HS_TRAIT(is_const, false) HS_TRUE_OF(is_const, const _T)
HS_TRAIT(is_volatile, false) HS_TRUE_OF(is_volatile, volatile _T)
HS_TRAIT(is_lvalue_reference, false) HS_TRUE_OF(is_lvalue_reference, _T &)
HS_TRAIT(is_rvalue_reference, false) HS_TRUE_OF(is_rvalue_reference, _T &&)
HS_TRAIT(is_reference, !is_same_v<_T, remove_reference_t<_T>>)
HS_TRAIT(is_pointer, !is_same_v<_T, remove_pointer_t<_T>>)
HS_TRAIT(is_array, !is_same_v<_T, remove_extent_t<_T>>)
HS_TRAIT(is_void, is_same_v<remove_cv_t<_T>, void>)
HS_TRAIT(is_null_pointer, is_same_v<remove_cv_t<_T>, nullptr_t>)
HS_TRAIT(is_function, !is_const_v<const _T> && !is_reference_v<_T>)
HS_TRAIT(is_object, is_const_v<const _T> && !is_void_v<_T>)
template <class> constexpr bool __to_member = false;
template <class _T, class _U> constexpr bool __to_member<_T _U::*> = true;
HS_TRAIT(is_member_pointer, __to_member<remove_cv_t<_T>>)
HS_TRAIT(is_enum, __is_enum(_T)) HS_TRAIT(is_class, __is_class(_T))
HS_TRAIT(is_union, __is_union(_T)) HS_TRAIT(is_empty, __is_empty(_T))
HS_TRAIT(is_final, __is_final(_T)) HS_TRAIT(is_abstract, __is_abstract(_T))
HS_TRAIT(is_polymorphic, __is_polymorphic(_T)) HS_TRAIT(is_pod, __is_pod(_T))
HS_TRAIT(is_aggregate, __is_aggregate(_T))
HS_TRAIT(is_trivially_copyable, __is_trivially_copyable(_T))
HS_TRAIT(is_trivially_destructible, __is_trivially_destructible(_T))
HS_TRAIT(is_trivial, __is_trivial(_T)) HS_TRAIT(is_standard_layout, __is_standard_layout(_T))
HS_RELATION(is_base_of, __is_base_of(_T, _U)) HS_RELATION(is_assignable, __is_assignable(_T, _U))
HS_MAKING(is_constructible) HS_MAKING(is_trivially_constructible)
HS_MAKING(is_nothrow_constructible)
HS_TRAIT(is_default_constructible, is_constructible_v<_T>)
HS_TRAIT(is_copy_constructible, is_constructible_v<_T, add_lvalue_reference_t<const _T>>)
HS_TRAIT(is_move_constructible, is_constructible_v<_T, add_rvalue_reference_t<_T>>)
HS_TRAIT(is_copy_assignable,
         is_assignable_v<add_lvalue_reference_t<_T>, add_lvalue_reference_t<const _T>>)
HS_TRAIT(is_move_assignable,
         is_assignable_v<add_lvalue_reference_t<_T>, add_rvalue_reference_t<_T>>)

#ifdef HS_BUILT_IN_TRAITS
#define HS_UNQUALIFIED(name)                                                                       \
    template <class _T> struct name<const _T> : name<_T> {};                                       \
    template <class _T> struct name<volatile _T> : name<_T> {};                                    \
    template <class _T> struct name<const volatile _T> : name<_T> {};                              \
    HS_VALUE(name)
HS_UNQUALIFIED(is_integral) HS_UNQUALIFIED(is_floating_point) HS_UNQUALIFIED(is_arithmetic)
HS_VALUE(is_signed) HS_VALUE(is_scalar)
template <class _T, class _U> constexpr bool is_convertible_v = is_convertible<_T, _U>::value;
#undef HS_UNQUALIFIED
#undef HS_BUILT_IN_TRAITS
#else
HS_TRAIT(is_integral, __among<remove_cv_t<_T>, bool, char, signed char, unsigned char, wchar_t,
         char16_t, char32_t, short, unsigned short, int, unsigned, long, unsigned long, long long,
         unsigned long long>)
HS_TRAIT(is_floating_point, __among<remove_cv_t<_T>, float, double, long double>)
HS_TRAIT(is_arithmetic, is_integral_v<_T> || is_floating_point_v<_T>)
HS_TRAIT(is_signed, conditional_t<is_arithmetic_v<_T>, _T, unsigned>(-1) < 1)
HS_TRAIT(is_scalar, is_arithmetic_v<_T> || is_enum_v<_T> || is_pointer_v<_T> ||
         is_member_pointer_v<_T> || is_null_pointer_v<_T>)
HS_RELATION(is_convertible, __is_convertible_to(_T, _U))
#endif
HS_TRAIT(is_unsigned, is_arithmetic_v<_T> && !is_signed_v<_T>)
HS_TRAIT(is_fundamental, is_arithmetic_v<_T> || is_void_v<_T> || is_null_pointer_v<_T>)
HS_TRAIT(is_compound, !is_fundamental_v<_T>)
HS_TRAIT(negation, !bool(_T::value))

HS_CHANGE(underlying_type, __underlying_type(_T))
HS_CHANGE(decay, conditional_t<is_array_v<remove_reference_t<_T>>,
                               add_pointer_t<remove_extent_t<remove_reference_t<_T>>>,
                               conditional_t<is_function_v<remove_reference_t<_T>>,
                                             add_pointer_t<_T>, remove_cvref_t<_T>>>)
// clang-format on

// The one of these types that is as wide as _T, with its qualifiers.
template <class _T, class _Char, class _Short, class _Int, class _Long, class _LongLong>
struct __as_wide {
    typedef conditional_t<__among<remove_cv_t<_T>, long long, unsigned long long>, _LongLong, _Long>
        _Widest;
    typedef conditional_t<
        sizeof(_T) == 1, _Char,
        conditional_t<sizeof(_T) == 2, _Short, conditional_t<sizeof(_T) == 4, _Int, _Widest>>>
        _Plain;
    typedef conditional_t<is_const_v<_T>, const _Plain, _Plain> _Const;
    typedef enable_if_t<is_integral_v<_T> || is_enum_v<_T>,
                        conditional_t<is_volatile_v<_T>, volatile _Const, _Const>>
        type;
};
template <class _T> struct make_signed : __as_wide<_T, signed char, short, int, long, long long> {};
template <class _T>
struct make_unsigned
    : __as_wide<_T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long> {};
template <class _T> using make_signed_t = typename make_signed<_T>::type;
template <class _T> using make_unsigned_t = typename make_unsigned<_T>::type;

template <class _T> struct alignment_of : integral_constant<size_t, alignof(_T)> {};
template <class _T> constexpr size_t alignment_of_v = alignof(_T);
template <class> struct rank : integral_constant<size_t, 0> {};
template <class _T> struct rank<_T[]> : integral_constant<size_t, rank<_T>::value + 1> {};
template <class _T, size_t _N> struct rank<_T[_N]> : rank<_T[]> {};
template <class _T> constexpr size_t rank_v = rank<_T>::value;
template <class, unsigned = 0> struct extent : integral_constant<size_t, 0> {};
template <class _T, unsigned _I>
struct extent<_T[], _I> : integral_constant<size_t, _I ? extent<_T, _I - 1>::value : 0> {};
template <class _T, size_t _N, unsigned _I>
struct extent<_T[_N], _I> : integral_constant<size_t, _I ? extent<_T, _I - 1>::value : _N> {};
template <class _T, unsigned _I = 0> constexpr size_t extent_v = extent<_T, _I>::value;

template <class...> struct conjunction : true_type {};
template <class _T, class... _U>
struct conjunction<_T, _U...>
    : conditional_t<bool(_T::value) && sizeof...(_U) != 0, conjunction<_U...>, _T> {};
template <class... _T> constexpr bool conjunction_v = conjunction<_T...>::value;
template <class...> struct disjunction : false_type {};
template <class _T, class... _U>
struct disjunction<_T, _U...>
    : conditional_t<!bool(_T::value) && sizeof...(_U) != 0, disjunction<_U...>, _T> {};
template <class... _T> constexpr bool disjunction_v = disjunction<_T...>::value;

template <class _T, class... _U> struct common_type : decay<_T> {};
template <class _T, class _U, class... _V>
struct common_type<_T, _U, _V...>
    : common_type<decltype(false ? declval<decay_t<_T>>() : declval<decay_t<_U>>()), _V...> {};
template <class... _T> using common_type_t = typename common_type<_T...>::type;
template <class _F, class... _T> using invoke_result_t = decltype(declval<_F>()(declval<_T>()...));
template <class _F, class... _T> struct invoke_result : __type_is<invoke_result_t<_F, _T...>> {};
} // namespace std

#undef HS_ALIAS
#undef HS_CHANGE
#undef HS_CHANGE_OF
#undef HS_VALUE
#undef HS_TRAIT
#undef HS_TRUE_OF
#undef HS_RELATION
#undef HS_MAKING
