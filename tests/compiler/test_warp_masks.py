"""Code for warps of 32 gives CUDA's answer whatever the size of the wave (promise 12)."""

import numpy as np

from tests.compiler.test_language import run

X = np.random.default_rng(0).integers(-50, 50, (4, 32), dtype=np.int32)
LANE = np.arange(32)


def bits(votes):
    return (votes.astype(np.int64) << np.arange(votes.shape[-1])).sum(-1)


def each(values):
    return np.repeat(values, X.size // values.size)


async def check(device, opening, cases, block=X.size, language="cuda"):
    """Each case is the body of a function of `x`, with what it should return in every thread."""
    calls = "".join(
        f"out[{row * X.size} + t] = [&](int x) -> int {{ {body} }}(in[t]);\n"
        for row, body in enumerate(cases)
    )
    kernel = (await device.compile(f"{opening}\n{calls}}}", language=language))["k"]
    out = np.zeros((len(cases), X.size), np.int32)
    _, out = await run(device, kernel, X, out, grid=1, block=block)
    for got, (body, expected) in zip(out, cases.items(), strict=True):
        assert got.tolist() == np.ravel(expected).astype(np.int32).tolist(), body


KERNEL = "__global__ void k(const int *in, int *out) { int t = threadIdx.x, lane = t % 32;"


async def test_a_32_bit_mask_means_32_lanes(device):
    scan = "for (int d = 1; d < 32; d *= 2) x = max(x, __shfl_up_sync(~0u, x, d)); return x;"
    cases = {
        scan: np.maximum.accumulate(X, 1),
        "return __shfl_sync(0xffffffff, x, 37);": each(X[:, 5]),
        "return __shfl_sync(-1, x, 3, 8);": each(X[:, 3::8]),
        "return __shfl_down_sync(~0u, x, 5);": X[:, np.where(LANE < 27, LANE + 5, LANE)],
        "return __shfl_xor_sync(~0u, x * 0.5, 17) * 2;": X[:, LANE ^ 17],
        "return __ballot_sync(~0u, x > 0);": each(bits(X > 0)),
        "return lane < 8 ? __ballot_sync(0xff, x > 0) : 0;": bits(X[:, :8] > 0)[:, None]
        * (LANE < 8),
        "return __any_sync(~0u, t == 40);": each(np.array([0, 1, 0, 0])),
        "return __all_sync(~0u, t != 70);": each(np.array([1, 1, 0, 1])),
        "int same; return __match_all_sync(~0u, t / 48, &same) & 6 | same;": each(
            np.array([7, 0, 7, 7])
        ),
        "return __reduce_add_sync(~0u, x);": each(X.sum(1)),
        "return lane % 2 ? __reduce_min_sync(0xaaaaaaaa, x) : 0;": each(X[:, 1::2].min(1))
        * np.tile(LANE % 2, 4),
        "return __match_any_sync(~0u, x & 3);": bits(X[:, :, None] & 3 == X[:, None] & 3),
    }
    await check(device, KERNEL, cases, language=None)


async def test_warp_size_agrees_with_32_bit_masks(device):
    total = "for (int d = warpSize / 2; d; d /= 2) x += __shfl_xor_sync(~0u, x, d); return x;"
    cases = {
        total: each(X.sum(1)),
        "return t % warpSize;": np.tile(LANE, 4),
        "return __ballot_sync(__activemask(), x > 0);": each(bits(X > 0)),
    }
    await check(device, KERNEL, cases)


async def test_cooperative_groups(device):
    opening = """
    #include <hip/hip_cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    struct Triple { int a, b, c; };
    __device__ int total(cg::thread_group group, int *room, int x) {
        int rank = group.thread_rank();
        for (int step = group.size() / 2; step; step /= 2) {
            room[rank] = x;
            group.sync();
            if (rank < step) x += room[rank + step];
            cg::sync(group);
        }
        return rank ? 0 : x;
    }
    __global__ void k(const int *in, int *out) {
        __shared__ int room[128];
        cg::thread_block block = cg::this_thread_block();
        cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
        auto tile = cg::tiled_partition<8>(warp);
        int t = block.thread_rank();
    """
    t, tiles = np.arange(X.size), X.reshape(-1, 8)
    cases = {
        "return block.size() + block.thread_index().y + block.group_index().x;": 128 + t // 16 % 4,
        "return warp.meta_group_rank() * 10 + warp.meta_group_size();": t // 32 * 10 + 4,
        "return tile.meta_group_rank() * 10 + tile.thread_rank();": t % 32 // 8 * 10 + t % 8,
        "return cg::this_grid().thread_rank() + cg::this_grid().size();": t + 128,
        "return t / warpSize;": t // 32,
        "return total(block, room, x);": X.sum() * (t == 0),
        "return total(cg::tiled_partition(block, 8), room + t / 8 * 8, x);": each(tiles.sum(1))
        * (t % 8 == 0),
        "return cg::reduce(warp, x, cg::plus<int>());": each(X.sum(1)),
        "return cg::reduce(tile, (float)x, cg::greater<float>());": each(tiles.max(1)),
        "return t & 8 ? cg::reduce(tile, x, cg::less<int>()) : 0;": each(tiles.min(1))
        * (t & 8 > 0),
        "return tile.shfl(Triple{0, 1, x}, 2).c;": each(tiles[:, 2]),
        "return tile.shfl_up(x, 3);": tiles[:, [0, 1, 2, 0, 1, 2, 3, 4]],
        "return tile.shfl_down(x, 3);": tiles[:, [3, 4, 5, 6, 7, 5, 6, 7]],
        "return warp.shfl_xor(x, 9);": X[:, LANE ^ 9],
        "return tile.ballot(x > 0);": each(bits(tiles > 0)),
        "return tile.any(x > 40) + 2 * tile.all(x > -40);": each(
            (tiles > 40).any(1) + 2 * (tiles > -40).all(1)
        ),
        "return tile.match_any(x & 1);": bits(tiles[:, :, None] & 1 == tiles[:, None] & 1),
        "int same; return tile.match_all(t / 12, same);": each(np.resize([255, 0, 255], 16)),
    }
    await check(device, opening, cases, block=(16, 4, 2))


async def test_a_mask_of_32_lanes_may_have_a_64_bit_type(device):
    cases = {
        "return __shfl_sync(0xffffffffull, x, 5);": each(X[:, 5]),
        "return __ballot_sync(0xffffffffUL, x > 0);": each(bits(X > 0)),
        "volatile size_t m = 0xffffffff; return __reduce_add_sync(m, x);": each(X.sum(1)),
        "volatile size_t m = 0xffffffff; return __shfl_up_sync(m, x, 1);": X[:, [0, *range(31)]],
    }
    await check(device, KERNEL, cases)
    sized = "size_t m = 0xffffffff; return __shfl_sync(m, x, warpSize - 1);"
    await check(device, KERNEL, {sized: each(X[:, 31])})


async def test_a_step_of_32_stays_in_the_warp(device):
    cases = {f"return __shfl_{way}_sync(~0u, x, 32);": X for way in ("up", "down", "xor")}
    await check(device, KERNEL, cases)


async def test_functions_with_no_mask_mean_32_lanes_in_cuda(device):
    cases = {
        "return __shfl(x, 0);": each(X[:, 0]),
        "return __shfl_up(x, 1);": X[:, [0, *range(31)]],
        "return __shfl_down(x, 1);": X[:, [*range(1, 32), 31]],
        "return __any(t == 40) + 2 * __all(t != 70);": each(np.array([2, 3, 0, 2])),
    }
    await check(device, KERNEL, cases)


async def test_hips_warp_is_the_wave(device):
    lanes = device.limits.warp_size
    waves = X.reshape(-1, lanes)
    total = "for (int d = warpSize / 2; d; d /= 2) x += __shfl_xor(x, d); return x;"
    cases = {
        total: each(waves.sum(1)),
        "return __popcll(__ballot(x > 0));": each((waves > 0).sum(1)),
        "return __shfl_sync(__activemask(), x, warpSize - 1);": each(waves[:, -1]),
    }
    await check(device, KERNEL, cases, language="hip")


async def test_lanes_that_have_exited_need_not_call(device):
    arms = "if (t & 32) return __ballot_sync(~0u, x > 0); else return __ballot_sync(~0u, x < 0);"
    source = f"{KERNEL} if (lane >= 20) return; out[t] = [&](int x) {{ {arms} }}(in[t]); }}"
    kernel = (await device.compile(source))["k"]
    _, out = await run(device, kernel, X, np.zeros_like(X), grid=3, block=X.size)
    votes = bits(X[:, :20] * np.array([[-1], [1], [-1], [1]]) > 0)
    assert out.reshape(X.shape).tolist() == (votes[:, None] * (LANE < 20)).tolist()
