/* What hiprtc lacks of the C library and of CUDA. It goes before every source. */

typedef __INTPTR_TYPE__ intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

/* hiprtc has malloc, but leaves new and delete undefined. Under their linker names, these give way
 * to any definition that a header or the source has. */
#define HS_OPERATOR extern "C" __device__ inline
HS_OPERATOR void *_Znwm(size_t size) { return malloc(size ? size : 1); }
HS_OPERATOR void *_Znam(size_t size) { return ::operator new(size); }
HS_OPERATOR void _ZdlPv(void *block) { free(block); }
HS_OPERATOR void _ZdaPv(void *block) { ::operator delete(block); }
HS_OPERATOR void _ZdlPvm(void *block, size_t) { ::operator delete(block); }
HS_OPERATOR void _ZdaPvm(void *block, size_t) { ::operator delete[](block); }
/* For over-aligned types. The word before the object remembers where its block starts. */
__device__ inline void *hs_new_aligned(size_t size, size_t alignment) {
    size_t room = size + alignment + sizeof(void *);
    void *block = room > size ? malloc(room) : nullptr;
    if (!block) return nullptr;
    void **object = (void **)(((uintptr_t)block + sizeof(void *) + alignment - 1) & -alignment);
    object[-1] = block;
    return object;
}
__device__ inline void hs_delete_aligned(void *object) {
    if (object) free(((void **)object)[-1]);
}
HS_OPERATOR void *_ZnwmSt11align_val_t(size_t size, size_t to) { return hs_new_aligned(size, to); }
HS_OPERATOR void *_ZnamSt11align_val_t(size_t size, size_t to) { return hs_new_aligned(size, to); }
HS_OPERATOR void _ZdlPvSt11align_val_t(void *at, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdaPvSt11align_val_t(void *at, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdlPvmSt11align_val_t(void *at, size_t, size_t) { hs_delete_aligned(at); }
HS_OPERATOR void _ZdaPvmSt11align_val_t(void *at, size_t, size_t) { hs_delete_aligned(at); }
#undef HS_OPERATOR
/* Placement. As templates, these give way too. */
template <class = void> __device__ inline void *operator new(size_t, void *at) noexcept {
    return at;
}
template <class = void> __device__ inline void *operator new[](size_t, void *at) noexcept {
    return at;
}

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#undef assert
#ifdef NDEBUG
#define assert(condition) ((void)0)
#else
#define assert(condition)                                                                          \
    ((condition) ? (void)0 : __assert_fail(#condition, __FILE__, __LINE__, __PRETTY_FUNCTION__))
#endif

#define __trap() __builtin_trap()

/* For hs_groups.hpp. The symbol tells amdgpu/grids.py that the module uses its grid's barrier. */
template <class Grid_> __device__ inline bool hs_grid_is_valid(Grid_) {
    __asm__ volatile(".ifndef hs_grid_marker\n.set hs_grid_marker, 0\n"
                     ".type hs_grid_marker, @object\n.endif");
    return __ockl_grid_is_valid();
}
template <class Grid_> __device__ inline void hs_grid_sync(Grid_ grid_) {
    if (!hs_grid_is_valid(grid_)) __trap();
    __ockl_grid_sync();
}

/* A sleep of 16 takes about 1,000 cycles. */
__device__ inline void __nanosleep(unsigned nanoseconds) {
    for (unsigned slept = 0; slept <= nanoseconds / 512 && slept < 2048; slept++)
        __builtin_amdgcn_s_sleep(16);
}

/* Clang puts these among the writable variables. A section of their own tells us that kernels only
 * read them, so that their readers can overlap. */
#undef __constant__
#define HS_TEXT_(x) #x
#define HS_TEXT(x) HS_TEXT_(x)
#define __constant__ __attribute__((constant, section(".hs_constant." HS_TEXT(__COUNTER__))))
