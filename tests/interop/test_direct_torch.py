"""The direct call on PyTorch's tensors, in eager and in compiled code."""

import numpy as np
import pytest

import hsastream as hs
from tests.interop.direct import KERNELS, ONE, SOURCE, add, scale
from tests.optional import needs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture
def torch():
    torch = needs("torch")
    yield torch
    torch.compiler.reset()


@pytest.fixture(params=["cpu", "cuda"])
def place(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch sees no GPU")
    return request.param


on_a_gpu = pytest.mark.parametrize("place", ["cuda"], indirect=True)
on_the_host = pytest.mark.parametrize("place", ["cpu"], indirect=True)


def scaled(x, factor=3.0):
    y, n = x.new_empty(x.shape), x.numel()
    scale(x, y, factor, n, grid=hs.cover(n))
    return y


@pytest.fixture
def triple(torch):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x)

        @staticmethod
        def backward(ctx, dy):
            return scaled(dy.contiguous())

    return Triple


def test_autograd_sees_a_write_and_no_read(torch, place, triple):
    x = torch.ones(4, device=place, requires_grad=True)
    for _ in range(2):
        y = x.exp()
        triple.apply(y).sum().backward()
        y = x.exp()
        scale(x, y, 1.0, 4, grid=1, block=4)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    torch.testing.assert_close(x.grad, 6 * x.exp())


def test_strided(torch, place):
    x = torch.arange(4, dtype=torch.int32, device=place)
    y = x.new_zeros(2)
    KERNELS["gather"](hs.strided(x[::2]), 2, y, grid=1, block=2)
    assert y.tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_a_data_loaders_workers(torch, place, monkeypatch):
    rows = list(scaled(torch.ones(4, 2, device=place)).cpu())
    if place == "cpu":  # once the parent has used a GPU, it raises in a worker
        monkeypatch.setattr(torch.Tensor, "is_pinned", None)
    loader = torch.utils.data.DataLoader(rows, None, num_workers=1, collate_fn=scaled, timeout=60)
    assert [row.tolist() for row in loader] == [[9, 9]] * 4


def test_one_compiled_graph_serves_every_size_forward_and_backward(torch, place, triple):
    def function(x):
        return triple.apply(x * 2).square().sum()

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in [(5, "default"), (700, "fail_on_recompile")]:
        x = torch.ones(size, device=place, requires_grad=True)
        with torch.compiler.set_stance(stance):
            compiled(x).backward()
        assert x.grad.tolist() == [72] * size


@on_the_host
def test_a_grid_of_two_dynamic_sizes(torch, place):
    def function(x):
        y = torch.empty_like(x)
        scale(x, y, 2.0, len(x), grid=hs.cover(x.shape), block=(4, 1))
        return y

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((3, 2), "default"), ((9, 4), "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert compiled(torch.ones(shape)).flatten()[shape[0] - 1] == 2


@on_the_host
def test_const_says_what_a_compiled_graph_mutates(torch, place):
    def function(x, y, z):
        KERNELS["pair"]((x, y, 5), grid=(1, 1), block=[2])
        before = y.clone()
        add(None, z[1:], 7, 1, **ONE)
        hs.jit(SOURCE, ["-DMORE=10"], instances=["put<3>"])["put<3>"](y, **ONE)
        add(z, z, 1, 2, grid=hs.cover(2, 1), block=(2, 1))
        return before

    x, y, z = (torch.ones(2, dtype=torch.int32) for _ in range(3))
    before = torch.compile(function, fullgraph=True, backend="aot_eager")(x, y, z)
    assert [each.tolist() for each in (before, y, z)] == [[6, 6], [13, 6], [2, 8]]
    assert (x._version, bool(y._version)) == (0, True)


@on_the_host
def test_what_cannot_be_traced_breaks_the_graph(torch, place, capsys):
    def printing(x):
        KERNELS["say"](x + 1, **ONE)

    def with_numpy(x):
        add(x, y := x + 1, np.int32(5), 1, **ONE)
        return y

    x = torch.ones(1, dtype=torch.int32)
    for function in (printing, with_numpy):
        with pytest.raises(Exception, match="joins a graph only if"):
            torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    torch.compiler.reset()
    torch.compile(printing, backend="aot_eager")(x)
    assert capsys.readouterr().out == "x is 2\n"
    assert torch.compile(with_numpy, backend="aot_eager")(x).item() == 6


@on_the_host
def test_a_compiled_call_raises_our_errors(torch, place):
    with pytest.raises(hs.ArgumentError, match="float64"):
        torch.compile(scaled, fullgraph=True, backend="aot_eager")(torch.ones(2).double())
    missing = torch.compile(lambda x: KERNELS["no"](x, **ONE), fullgraph=True, backend="aot_eager")
    with pytest.raises(hs.LoadError):
        missing(torch.ones(2))


@on_a_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # of torch's own, at its start
def test_reduce_overhead(torch, place):
    compiled = torch.compile(lambda x: scaled(x + 1) + 1, fullgraph=True, mode="reduce-overhead")
    for value in range(4):
        assert compiled(torch.full((2,), float(value), device=place))[0] == 3 * value + 4


@on_a_gpu
def test_first_use_in_a_capture(torch, place):
    kernel = hs.jit("__global__ void step(int* x) { assert(*x >= 0); ++*x; }")["step"]
    x, graph = torch.zeros(1, dtype=torch.int32, device=place), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x, **ONE)
        kernel(x, **ONE)
        with pytest.raises(hs.ArgumentError, match="it prints"):
            KERNELS["say"](x, **ONE)
    graph.replay()
    graph.replay()
    assert x.item() == 4


@on_a_gpu
def test_the_driver_prints_and_host_calls_are_refused(torch, place, capfd):
    x = torch.full((1,), 4, dtype=torch.int32, device=place)
    KERNELS["say"](x, **ONE)
    assert capfd.readouterr().out == "x is 4\n"
    with pytest.raises(hs.LoadError, match="hs_call"):
        KERNELS["ask"](x, **ONE)


@on_a_gpu
def test_cupy_on_another_stream(torch, place):
    cupy = pytest.importorskip("cupy")
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        x, y = torch.zeros(4, dtype=torch.int32, device=place), cupy.zeros(4, np.int32)
        add(y, y, 1, 4, grid=1, block=4)
        torch.cuda._sleep(20_000_000)
        add(x.add_(2), y, 1, 4, grid=1, block=4)
        add(y, y, 1, 4, grid=1, block=4)
        assert y.tolist() == [4] * 4
