"""Data-parallel steps, with an all-reduce between two kernels, as an external call.

Run `torchrun --nproc-per-node 2 torchrun_all_reduce.py`. The ranks use NCCL if each has a GPU of
its own. Otherwise they use gloo, as NCCL refuses two ranks on one GPU.
"""

import asyncio
import os

import torch
import torch.distributed as dist

import hsastream as hs

SOURCE = """
extern "C" __global__ void gradient(const float* weights, float target, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = weights[i] - target * i;
}
extern "C" __global__ void descend(float* weights, const float* gradients, float rate, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) weights[i] -= rate * gradients[i];
}"""
N, STEPS = 1024, 30


async def train(name: str, place: str, rank: int, ranks: int) -> torch.Tensor:
    """Each rank pulls the weights towards a target of its own, so they settle on the mean."""
    weights, gradients = (torch.zeros(N, device=place) for _ in range(2))
    async with hs.open_device(name) as device, device.open_stream() as stream:
        module, grid = await device.compile(SOURCE), hs.cover(N)
        all_reduce = device.external(lambda _: dist.all_reduce(gradients), writes=[gradients])
        for _ in range(STEPS):
            await stream.launch(module["gradient"], weights, float(rank), gradients, N, grid=grid)
            await stream.launch(all_reduce)
            await stream.launch(module["descend"], weights, gradients, 0.5 / ranks, N, grid=grid)
    return weights.cpu()


def main() -> None:
    backend = os.environ.get("HSASTREAM_DEVICE", hs.devices()[0].backend).partition(":")[0]
    name, place, collectives = "cpu", "cpu", "gloo"
    if backend != "cpu" and (gpus := torch.cuda.device_count()):
        index = int(os.environ["LOCAL_RANK"]) % gpus
        torch.cuda.set_device(index)
        name, place = f"{backend}:{index}", f"cuda:{index}"
        collectives = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(collectives)
    try:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        weights = asyncio.run(train(name, place, rank, ranks))
        torch.testing.assert_close(weights, torch.arange(N) * (ranks - 1) / 2)
        print(f"rank {rank} of {ranks} reached the mean on {name}, over {collectives}\n", end="")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
