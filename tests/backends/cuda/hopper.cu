// A cooperative reduction, and a copy by TMA in which each cluster's groups swap their tiles.
#include <cooperative_groups.h>
#include <cuda.h>
namespace cg = cooperative_groups;

extern "C" __global__ void total(const int *x, int n, int *sums) {
    cg::grid_group grid = cg::this_grid();
    int sum = 0;
    for (int i = grid.thread_rank(); i < n; i += grid.size())
        sum += x[i];
    if (threadIdx.x == 0) sums[blockIdx.x] = 0;
    __syncthreads();
    atomicAdd(sums + blockIdx.x, sum);
    grid.sync();
    for (unsigned group = 1; grid.thread_rank() == 0 && group < gridDim.x; group++)
        sums[0] += sums[group];
}

constexpr int ROWS = 8, COLUMNS = 32;

extern "C" __global__ void swap_tiles(int add, const __grid_constant__ CUtensorMap from,
                                      const __grid_constant__ CUtensorMap to) {
    __shared__ alignas(128) int loaded[ROWS * COLUMNS], stored[ROWS * COLUMNS];
    __shared__ unsigned long long arrival;
    cg::cluster_group cluster = cg::this_cluster();
    unsigned barrier = __cvta_generic_to_shared(&arrival);
    int column = blockIdx.x * COLUMNS, row = blockIdx.y * ROWS;
    if (threadIdx.x == 0)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;\n"
                     "fence.proxy.async;\n"
                     "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %5;\n"
                     "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%1], [%2, {%3, %4}], [%0];\n"
                     "{ .reg .pred done; again:\n"
                     "mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }"
                     :
                     : "r"(barrier), "r"((unsigned)__cvta_generic_to_shared(loaded)), "l"(&from),
                       "r"(column), "r"(row), "n"(ROWS * COLUMNS * 4)
                     : "memory");
    cluster.sync();
    const int *theirs = cluster.map_shared_rank(loaded, cluster.block_rank() ^ 1);
    stored[threadIdx.x] = theirs[threadIdx.x] + add;
    asm volatile("fence.proxy.async;" ::: "memory");
    cluster.sync();
    if (threadIdx.x == 0)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                     "cp.async.bulk.commit_group;\n"
                     "cp.async.bulk.wait_group 0;"
                     :
                     : "l"(&to), "r"(column), "r"(row),
                       "r"((unsigned)__cvta_generic_to_shared(stored))
                     : "memory");
}
