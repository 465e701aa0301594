/* Follows the prelude of a kernel that HIP will launch. It has the compiler tell us which kernels
 * reach printf or hs_call, since those share one hidden argument with assert and malloc.
 *
 * A kernel's metadata lists the hidden arguments that it may read. So each of the two seems to read
 * one more, which is harmless to list. For a kernel that it cannot see through, the compiler lists
 * them all. So each also seems to write a variable, which is dropped from a module that has no such
 * call. `hip_program.py` looks for both. */

static __device__ volatile long hs_notice_print __asm("hs_notice_print");
static __device__ volatile long hs_notice_call __asm("hs_notice_call");

__device__ inline __attribute__((always_inline)) void hs_notice(volatile long &variable,
                                                                int offset) {
    int never = 0;
    __asm__ volatile("" : "+v"(never));
    if (never) variable = ((const long *)__builtin_amdgcn_implicitarg_ptr())[offset / 8];
}

#define HS_NOTICE_CALL() hs_notice(hs_notice_call, 112) /* hidden_completion_action */

/* Clang starts every printf with this call. The device library's own gives way to ours. */
extern "C" __device__ unsigned long __ockl_fprintf_stdout_begin();
extern "C" __device__ unsigned long __ockl_printf_begin(unsigned long) {
    hs_notice(hs_notice_print, 104); /* hidden_default_queue */
    return __ockl_fprintf_stdout_begin();
}
