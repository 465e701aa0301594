"""Work that overwrites a tensor with a history makes `backward` raise, and is not refused."""

import numpy as np
import pytest

import hsastream as hs
from hsastream.interop import libraries
from tests.interop.direct import scale
from tests.interop.test_direct_torch import place, torch

__all__ = ["place", "torch"]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

SOURCE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
TWO = {"grid": 1, "block": 2}


def double(y):
    scale(y, y, 2.0, y.numel(), grid=hs.cover(y.numel()))


def no_derivative(writer="scale"):
    return pytest.raises(RuntimeError, match=f"{writer}.*has no derivative")


@pytest.fixture
def x(torch, place):
    return torch.ones(4, device=place, requires_grad=True)


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[2:], lambda y: y.chunk(2)[1]])
def test_backward_raises_through_the_tensor_and_its_views(x, part):
    y = x * 1
    earlier, view = y * 3, y[1:]
    for _ in range(2):
        double(part(y))
    assert y[3] == 4
    for each in (y, view):
        with no_derivative():
            each.sum().backward()
    earlier.sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_view_that_is_older_than_its_bases_history(torch, x):
    y = torch.zeros_like(x)
    view = y[2:]
    y.add_(x)
    double(view)
    with no_derivative():
        y.sum().backward()


def test_what_has_no_history_to_contradict_is_left_alone(torch, x):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            double(y)
            ctx.mark_dirty(y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    double(x)
    double(x[2:])
    y, constant = x * 1, torch.empty_like(x)
    scale(y, constant, 1.0, 4, grid=1, block=4)
    double(y.detach())
    with torch.no_grad():
        double(y)
    Double.apply(y).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [2] * 4 and not constant.requires_grad


@pytest.mark.parametrize("calls", ["in C", "in Python"])
async def test_a_stream_does_the_same(torch, place, x, calls, monkeypatch):
    if calls == "in Python":
        monkeypatch.setattr(libraries, "_torch_calls", lambda: None)
    async with hs.open_device(place) as device, device.open_stream() as stream:
        twice = (await device.compile(SOURCE))["twice"]
        idle = device.external(lambda _: None)
        for writer, write in [
            ("twice", lambda y: stream.run(twice, y, **TWO)),
            ("twice", lambda y: stream.run(device.graph([twice.bind(y, **TWO)] * 2))),
            ("twice", lambda y: stream.run(device.graph([twice.bind(y, **TWO), idle]))),
            ("fill", lambda y: stream.fill(y, 0)),
            ("copy", lambda y: stream.copy(y, np.zeros(4, np.float32))),
        ]:
            await write(y := x * 1)
            with torch.no_grad():
                await write(x)
            with no_derivative(writer):
                y.sum().backward()
        y = x * 1
        call = device.external(lambda _: y.mul_(2), writes=[y])
        for work in (call, device.graph([call, idle])):
            await stream.run(work)
    y.sum().backward()
    assert x.grad.tolist() == [4] * 4


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_compiled_function_does_the_same(torch, x, compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def function(x):
        y = x * 1
        double(y[2:])
        return y, x * 3

    y, _ = function(x)
    assert y.tolist() == [1, 1, 2, 2]
    with no_derivative():
        y.sum().backward()
    function(x)[1].sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_dynamo_never_reads_the_table_of_modules(torch, x):
    """It would fail if another thread imported anything meanwhile."""

    def function(x):
        y = x * 1
        double(y)
        return y

    guards = torch._dynamo.explain(function)(x).out_guards
    assert guards
    assert not [guard.name for guard in guards if "modules" in guard.name]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which dynamo reads of its inputs
def test_a_compiled_function_tells_a_leaf_from_a_view(torch, x):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        double(x)
        return x * 3

    function(x).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([2] * 4, [3] * 4)
    y = function((x * 1)[2:])
    with no_derivative():
        y.sum().backward()
