"""Trains a small network whose activation has a forward and a backward kernel of its own.

It needs PyTorch, and uses a GPU if there is one. Pass --compile to run it under torch.compile.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

import hsastream as hs

KERNELS = hs.jit("""
__global__ void forward(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] / (1 + fabsf(x[i]));
}

__global__ void backward(const float* x, const float* dy, float* dx, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float below = 1 + fabsf(x[i]);
    dx[i] = dy[i] / (below * below);
}""")


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x)
        y, n = torch.empty_like(x), x.numel()
        KERNELS["forward"](x, y, n, grid=hs.cover(n))
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        dx, n = torch.empty_like(x), x.numel()
        KERNELS["backward"](x, dy.contiguous(), dx, n, grid=hs.cover(n))
        return dx


def train(activation: Callable[..., torch.Tensor], device: str, compiled: bool) -> list[float]:
    """Fits a sine, and gives the loss at each step."""
    torch.manual_seed(0)
    first, second = torch.nn.Linear(1, 32).to(device), torch.nn.Linear(32, 1).to(device)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.05)
    x = torch.linspace(-3, 3, 256, device=device).unsqueeze(1)

    def error(x: torch.Tensor) -> torch.Tensor:
        return (second(activation(first(x))) - x.sin()).square().mean()

    step, losses = torch.compile(error, fullgraph=True) if compiled else error, []
    for _ in range(100):
        optimizer.zero_grad()
        loss = step(x)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(device: str, compiled: bool = False) -> None:
    ours = train(Softsign.apply, device, compiled)
    theirs = train(torch.nn.functional.softsign, device, False)
    same = torch.allclose(torch.tensor(ours), torch.tensor(theirs), rtol=1e-3)
    print(f"loss from {ours[0]:.3f} to {ours[-1]:.3f}, matches PyTorch's own: {same}")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu", "--compile" in sys.argv)
