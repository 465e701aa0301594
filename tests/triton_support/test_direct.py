"""`hs.triton(fn)[grid](...)`: through real HIP on a virtual GPU, and on PyTorch's CUDA tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hsastream as hs
from hsastream import store
from hsastream.interop import tensors
from hsastream.interop.libraries import Library, library_of
from tests.backends.hsa.conftest import rocm
from tests.backends.hsa.exchange import ExchangeTensor
from tests.backends.hsa.hip_tensor import COUNT
from tests.backends.hsa.test_direct import finished
from tests.backends.hsa.test_external import FILLED, code, run
from tests.backends.hsa.test_hip_driver import replay
from tests.backends.hsa.test_hip_streams import capture
from tests.conftest import require
from tests.triton_support.test_arguments import QUIET, descriptor, tuned_tiles
from tests.triton_support.test_functions import axpy, blocks, tl, triton, tuned_axpy

__all__ = ["rocm", "run"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:triton")


def transpose(out, x, row, column, SIZE: tl.constexpr):
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    tl.store(out + rows * SIZE + columns, tl.load(x + rows * row + columns * column))


def double_on_device(x):
    tiles = tl.make_tensor_descriptor(x, [32, 32], [32, 1], [32, 32])
    tiles.store([0, 0], 2 * tiles.load([0, 0]))


async def through_hip(tunings):
    store.TUNINGS.name = tunings  # an earlier run's choice would leave nothing to tune
    theirs, function = ExchangeTensor(code()), tuned_axpy()
    call = hs.triton(function)[blocks]
    with capture(theirs.stream), pytest.raises(hs.ArgumentError, match="before the capture"):
        call(None, theirs, COUNT)
    assert call(None, y=theirs, n=COUNT).name == "axpy"
    assert finished(theirs) == [1] * COUNT
    gate = theirs.fill_behind_gate()
    with ThreadPoolExecutor() as pool:
        pool.submit(call, None, y=theirs, n=COUNT).result()
    gate[0] = 1
    with capture(theirs.stream) as graph:
        call(None, theirs, COUNT)
        hs.triton(function)[0,](None, theirs, COUNT)
    replay(graph, theirs.stream, 2)
    assert finished(theirs) == (FILLED + 3).tolist()
    del function.best_config
    function.configs.clear()  # so a stream can only take the choice that has been made
    async with hs.open_device("hsa") as device, device.open_stream() as stream:
        await stream.run(hs.triton(function), None, theirs, COUNT, grid=blocks)
    assert finished(theirs) == (FILLED + 4).tolist()


def test_it_is_tuned_ordered_and_captured_through_hip(run, tunings):
    run(through_hip, str(tunings), **QUIET)


async def counting_writes():
    x, y, written = ExchangeTensor(code()), ExchangeTensor(code()), []
    Library.bar_gradients = lambda library, op: None
    tensors.library_of = lambda *args: counted(library_of(*args))

    def counted(library):
        library.bump = written.extend
        return library

    call = hs.triton(triton.jit(axpy))[1,]
    for _ in range(2):
        call(x, y, 4)
    assert written == [y, y]
    finished(y)


def test_its_library_is_told_of_what_it_writes(run):
    run(counting_writes, **QUIET)


def test_memory_on_the_host_is_refused():
    with pytest.raises(hs.ArgumentError, match="on the host"):
        hs.triton(triton.jit(axpy))[1,](None, np.zeros(4, np.float32), 4)


@pytest.fixture
def torch():
    require("cuda")
    return pytest.importorskip("torch")


def test_a_tensor_may_have_any_strides_and_autograd_sees_what_is_written(torch):
    kernel, whole = hs.triton(triton.jit(transpose)), torch.rand(32, 32, device="cuda")
    out = torch.empty(16, 16, device="cuda")
    for x in [whole[:16, :16].T, whole[::2, 1::2], whole[0, :16].expand(16, 16)] * 2:
        kernel[1,](out, x, *x.stride(), SIZE=16)
        assert torch.equal(out, x)
    assert (out._version, whole._version) == (6, 0)
    y = torch.ones(1, device="cuda", requires_grad=True) * 1
    hs.triton(increment)[1,](y)
    with pytest.raises(RuntimeError, match="has no derivative"):
        y.backward()


def test_descriptors_from_the_host_and_the_device(torch):
    x, y = torch.rand(32, 32, device="cuda"), torch.zeros(32, 32, device="cuda")
    call = hs.triton(tuned_tiles())[lambda meta: (32 // meta["ROWS"],)]
    for _ in range(3):
        call(descriptor(x, [1, 1]), target=descriptor(y, [1, 1]))
        hs.triton(triton.jit(double_on_device))[1,](y)
        assert torch.equal(y, 4 * x)


def test_trials_give_a_hook_copies(torch):
    y = torch.zeros(64, device="cuda")
    configs = [triton.Config({"BLOCK": n}, pre_hook=lambda a: a["y"].add_(10)) for n in (64, 128)]
    kernel = hs.triton(triton.autotune(configs, [])(triton.jit(axpy)))
    for count in (1, 2, 3):
        kernel[blocks](None, y, 64)
        assert y.tolist() == [11 * count] * 64


@pytest.mark.parametrize("option", [{}, {"launch_cooperative_grid": True}, {"num_ctas": 2}])
def test_it_is_captured_by_pytorch(torch, option):
    if "num_ctas" in option and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need sm_90")
    call, y = hs.triton(triton.jit(axpy))[2,], torch.zeros(768, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(2):
            call(None, y, 768, BLOCK=256, **option)
    graph.replay()
    assert y.tolist() == [2] * 512 + [0] * 256


@triton.jit
def increment(y):
    tl.store(y, tl.load(y) + 1)


def test_it_joins_a_compiled_graph(torch):
    kernel = hs.triton(increment)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(x):
        y = x * 2
        hs.triton(increment)[1,](y)
        kernel[1,](y)
        return y

    assert twice(torch.ones(1, device="cuda")).item() == 4
