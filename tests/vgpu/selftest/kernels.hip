#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL shuffles(int (*out)[256], const int *in) {
    int i = INDEX, x = in[i];
    out[0][i] = __shfl_xor(x, 5);
    out[1][i] = __shfl_up(x, 3);
    out[2][i] = __popcll(__ballot(x > 0));
    out[3][i] = __builtin_amdgcn_update_dpp(-1, x, 0x112, 0xf, 0xf, false); // row_shr:2
    out[4][i] = __builtin_amdgcn_ds_swizzle(x, 0x041f);                     // swap neighbours
    out[5][i] = __builtin_amdgcn_ds_permute(4 * (i + 1), x);
    out[6][i] = __builtin_amdgcn_readlane(x, 7);
}

// With an index of 1, each instruction uses v11 in place of v10, and scalars stay as they are.
#define INDEXED(operands, instruction)                                                             \
    ({                                                                                             \
        int result;                                                                                \
        asm volatile("v_mov_b32 v10, 1.0\n v_mov_b32 v11, 2.0\n s_mov_b32 s20, 1\n"                \
                     "s_set_gpr_idx_on s20, gpr_idx(" operands ")\n" instruction                   \
                     "\n s_set_gpr_idx_off\n v_add_u32 %0, s20, v11"                               \
                     : "=v"(result)                                                                \
                     :                                                                             \
                     : "v10", "v11", "s20");                                                       \
        result;                                                                                    \
    })

KERNEL indexed(int *out) {
    out[0] = INDEXED("DST", "v_writelane_b32 v10, 7, 0");
    out[1] = INDEXED("SRC0,DST", "v_readlane_b32 s20, v10, 0");
    out[2] = INDEXED("SRC0,DST", "v_readfirstlane_b32 s20, v10");
    out[3] = INDEXED("DST", "v_fmac_f32 v10, 2.0, v10");
    out[4] = INDEXED("SRC0,DST", "v_pk_add_u16 v10, v10, v10");
}

KERNEL half_loads(int *out, const int *in) {
    int low = -1, high = -1;
    asm volatile("global_load_short_d16 %0, %2, off\n global_load_short_d16_hi %1, %2, off\n"
                 "s_waitcnt vmcnt(0)"
                 : "+v"(low), "+v"(high)
                 : "v"(in));
    out[0] = low;
    out[1] = high;
}

KERNEL integer_atomics(int *out, const int *in) {
    __shared__ int bins[16];
    int x = in[INDEX];
    if (threadIdx.x < 16) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&bins[x & 15], 1);
    __syncthreads();
    if (threadIdx.x < 16) atomicAdd(&out[threadIdx.x], bins[threadIdx.x]);
    atomicMin(&out[16], x);
    atomicMax(&out[17], x);
    atomicXor(&out[18], x);
    atomicInc((unsigned *)&out[19], 99);
}

KERNEL float_atomics(double *out, const double *in) {
    __shared__ float sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    unsafeAtomicAdd(&sum, (float)in[INDEX]);
    __syncthreads();
    if (threadIdx.x == 0) unsafeAtomicAdd(&out[0], (double)sum);
    atomicAdd(&out[1], in[INDEX]);
}

template <class T> __device__ T mirrored(T x) {
    __shared__ T slots[128];
    slots[threadIdx.x] = x;
    __syncthreads();
    return slots[127 - threadIdx.x];
}

KERNEL lds(int (*out)[256], const int *in) {
    int i = INDEX, x = in[i];
    out[0][i] = mirrored<signed char>(x);
    out[1][i] = mirrored<unsigned short>(x);
    out[2][i] = mirrored<long>((long)x << 32) >> 32;
    int4 wide = mirrored(make_int4(1, 2, 3, x));
    out[3][i] = wide.x + wide.y + wide.z - 6 + wide.w;
}

KERNEL scratch(int *out, const int *in) {
    volatile short table[64];
    for (int k = 0; k < 64; k++)
        table[k] = k * INDEX;
    out[INDEX] = table[in[INDEX] & 63];
}

__device__ __noinline__ int fibonacci(int n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

KERNEL recursion(int *out, const int *in) { out[INDEX] = fibonacci(in[INDEX] & 7); }

// Triton's way to mask an access: the buffer ends after 100 elements.
KERNEL buffer_range(int *out, int *in) {
    auto from = __builtin_amdgcn_make_buffer_rsrc(in, 0, 400, 0x27000);
    auto to = __builtin_amdgcn_make_buffer_rsrc(out, 0, 800, 0x27000);
    int x = __builtin_amdgcn_raw_buffer_load_b32(from, 4 * INDEX, 0, 0);
    __builtin_amdgcn_raw_buffer_store_b32(x + 1, to, 4 * INDEX, 0, 0);
}

#ifdef __gfx942__
KERNEL tiny_floats(float (*out)[256], const float *in) {
    float x = in[INDEX];
    int fp8 = __builtin_amdgcn_cvt_pk_fp8_f32(0, x, 0, true);
    int bf8 = __builtin_amdgcn_cvt_pk_bf8_f32(0, x, 0, false);
    out[0][INDEX] = __builtin_amdgcn_cvt_f32_fp8(fp8, 3);
    out[1][INDEX] = __builtin_amdgcn_cvt_pk_f32_bf8(bf8, false)[1];
}
#endif

// Every wave spins, with no s_sleep, until the last wave of the last group has run.
KERNEL wait_for_last(volatile int *flag) {
    if (INDEX == gridDim.x * blockDim.x - 1) *flag = 1;
    __syncthreads();
    while (!*flag) {
    }
}

KERNEL greet() {
    if (threadIdx.x == 1) printf("item %d of %s: %.2f\n", (int)threadIdx.x, "two", 1.5);
}
