typedef unsigned char pixel;

// Coordinates past the border read the border.
__device__ int at(const pixel* image, int x, int y, int size) {
    return image[min(max(y, 0), size - 1) * size + min(max(x, 0), size - 1)];
}

extern "C" __global__ void blur(const pixel* in, pixel* out, int size) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= size || y >= size) return;
    int sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        sum += (2 - dy * dy) * (at(in, x - 1, y + dy, size) + 2 * at(in, x, y + dy, size) +
                                at(in, x + 1, y + dy, size));
    out[y * size + x] = sum / 16;
}

extern "C" __global__ void edges(const pixel* in, pixel* out, int size) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= size || y >= size) return;
    int across = 0, down = 0;
    for (int d = -1; d <= 1; d++) {
        across += (2 - d * d) * (at(in, x + 1, y + d, size) - at(in, x - 1, y + d, size));
        down += (2 - d * d) * (at(in, x + d, y + 1, size) - at(in, x + d, y - 1, size));
    }
    out[y * size + x] = min(abs(across) + abs(down), 255);
}

// Each group of 256 counts its share in shared memory, then adds that to the total.
extern "C" __global__ void histogram(const pixel* in, unsigned* bins, int count) {
    __shared__ unsigned local[256];
    local[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        atomicAdd(&local[in[i]], 1u);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], local[threadIdx.x]);
}
