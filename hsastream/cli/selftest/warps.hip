// Each language's usual spelling.
#ifdef __HIPCC__
#define WARP(name, ...) name(__VA_ARGS__)
#else
#define WARP(name, ...) name##_sync(0xffffffffu, __VA_ARGS__)
#endif

// Writes a row for each operation.
extern "C" __global__ void warps(unsigned long long* out, const unsigned* in) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, n = gridDim.x * blockDim.x;
    unsigned value = in[i], sum = value;
    for (int distance = warpSize / 2; distance; distance /= 2)
        sum += WARP(__shfl_xor, sum, distance);
    out[i] = warpSize;
    out[i += n] = sum;
    out[i += n] = WARP(__shfl, value, warpSize - 1);
    out[i += n] = WARP(__shfl, value, 3, 16);
    out[i += n] = WARP(__shfl_up, value, 1);
    out[i += n] = WARP(__shfl_down, value, 1);
    out[i += n] = WARP(__ballot, value & 1);
    out[i += n] = WARP(__any, value == 0) != 0;
    out[i += n] = WARP(__all, value != 0) != 0;
}
