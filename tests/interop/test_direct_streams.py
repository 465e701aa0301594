"""The direct call on the fake driver: which stream it takes, and when it waits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from structlog.testing import capture_logs

import hsastream as hs
from hsastream.abi import dlpack
from hsastream.direct import sources
from tests.fake_cuda import counting, refusing
from tests.fake_cuda.plugin import PARAMETER
from tests.fake_cuda.tensor import Library, create
from tests.interop.direct import SOURCE
from tests.kit import run_script

FOUR = {"grid": 1, "block": 4}


@pytest.fixture(params=[PARAMETER])
def library(fake_driver, monkeypatch):
    monkeypatch.setattr(sources, "_targets", {})  # a real GPU has the same place
    with Library() as library, library.on(library.stream()):
        yield library


@pytest.fixture
def kernels(library, monkeypatch):
    monkeypatch.setattr(sources, "_by_unit", {})
    monkeypatch.setattr(sources, "by_token", {})
    return hs.jit(SOURCE, ["-DMORE=10"], instances=["put<3>"])


def test_it_takes_the_current_stream_and_makes_only_a_launch(library, kernels):
    x, y, add = library.tensor([0] * 4), library.tensor([0] * 4), kernels["add"]
    release = library.hold()
    x.fill(2)
    with counting() as first:
        add(x, y, 1, 4, **FOUR)
    with counting() as second:
        add(y, x, 1, 4, **FOUR)
    assert not [name for name in first if "StreamCreate" in name or "Synchronize" in name]
    assert second["cuLaunchKernel"] + second["cuGraphLaunch"] == 1
    assert not second["cuCtxPushCurrent"]
    release()
    assert x.tolist() == [4] * 4


def test_a_thread_with_no_context_is_left_with_none(library, kernels):
    x = library.tensor([1] * 4)

    def call():
        for _ in range(2):
            kernels["add"](x, x, 1, 4, **FOUR)
        return create("cuCtxGetCurrent")

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call).result() == 0
    assert x.tolist() == [3] * 4


def test_one_kernel_goes_from_device_to_device(library, kernels, capsys):
    x, array, add = library.tensor([0] * 4), np.zeros(4, np.int32), kernels["add"]
    for each in (x, array, x, x, array):
        add(each, each, 1, 4, **FOUR)
        add(each, each, 1, 4, grid=0, block=4)
    assert (x.tolist(), array.tolist()) == ([3] * 4, [2] * 4)
    add(x, x, 1, 4, **FOUR)
    with pytest.raises(hs.ArgumentError, match=r"parameter 2 is on the host.*on GPU 0"):
        add(x, array, 1, 4, **FOUR)
    with pytest.raises(hs.ArgumentError, match="parameter 3"):
        add(x, x, 1.5, 4, **FOUR)
    kernels["say"](library.tensor([0]), grid=1, block=1)
    kernels["say"](None, grid=1, block=1)
    assert capsys.readouterr().out == "x is -1\n"


@pytest.mark.parametrize("held", ["first", "second"])
def test_two_libraries_are_joined(library, kernels, held):
    x, y, other = library.tensor([0] * 4), library.tensor([0] * 4), library.stream()
    theirs = library.elsewhere(other, y)
    with library.on(other if held == "second" else library.current):
        release = library.hold()
        x.fill(2)
    kernels["add"](x, theirs, 1, 4, **FOUR)
    assert library.busy(other)
    assert library.busy(library.current)
    release()
    with library.on(other):
        assert y.tolist() == [3] * 4


def test_what_cannot_be_ordered_is_finished_and_is_not_captured(library, kernels):
    x, hiding = library.tensor([0] * 4), library.tensor([0] * 4, shows_stream=False)
    theirs = library.elsewhere(library.stream(), x)
    for name, args in [("add", (hiding, hiding, 0, 4)), ("say", (x,))]:
        with counting() as made:
            kernels[name](*args, **FOUR)
        assert made["cuStreamSynchronize"] == 1
    export = hiding.__dlpack__  # as if its own stream were idle, and no part of the capture
    hiding.__dlpack__ = lambda stream, max_version: export(dlpack.NO_ORDERING, max_version)
    for name, args, reason in [
        ("say", (x,), "it prints"),
        ("add", (hiding, x, 1, 4), "hides its stream"),
        ("add", (theirs, x, 1, 4), "not part of the capture"),
    ]:
        with library.capturing(), pytest.raises(hs.ArgumentError, match=reason):
            kernels[name](*args, **FOUR)


@pytest.mark.parametrize("check", ["0", "1"])
def test_first_use_in_a_capture(library, kernels, monkeypatch, check):
    monkeypatch.setenv("HSASTREAM_CHECK", check)
    x = library.tensor([0] * 4)
    with library.capturing():
        kernels["add"](x, x, 1, 4, **FOUR)
    with counting() as made:
        kernels["add"](x, x, 2, 4, **FOUR)
    assert made["cuStreamSynchronize"] == int(check)
    assert x.tolist() == [2] * 4


async def test_checking_says_once_that_a_tensor_is_unguarded(library, kernels, monkeypatch):
    monkeypatch.setenv("HSASTREAM_CHECK", "1")
    x, y = library.tensor([0] * 4), library.tensor([0] * 4)
    with capture_logs() as events:
        for _ in range(2):
            kernels["add"](x, y, 1, 4, **FOUR)
        async with hs.open_device("cuda") as device, device.open_stream() as stream:
            add = (await device.compile(SOURCE, ["-DMORE=10"]))["add"]
            for _ in range(2):
                await stream.run(add, x, y, 1, 4, **FOUR)
    told = [each["argument"] for each in events if each["event"] == "unguarded argument"]
    assert told == ["y (parameter 2)"] * 2


def test_refusals(library, kernels):
    x = library.tensor([0] * 4)
    with pytest.raises(hs.LoadError, match="ask uses hs_call"):
        kernels["ask"](x, **FOUR)
    for _ in range(2):  # the first call and the later ones go different ways
        with library.on(12345), pytest.raises(hs.Error, match="add could not be launched"):
            kernels["add"](x, x, 1, 4, **FOUR)  # on a stream that does not exist


def test_a_checked_call_raises_its_fault(fake_driver):
    script = """
        import pytest
        from tests.fake_cuda.tensor import Library
        os.environ["HSASTREAM_CHECK"] = "1"
        x, kernel = Library().tensor([0]), hs.jit("__global__ void k(int*) { __trap(); }")["k"]
        with pytest.raises(hs.KernelFault, match="kernel k"):
            kernel(x, **ONE)
        with pytest.raises(hs.DeviceLost):
            kernel(x, **ONE)"""
    run_script(fake_driver, script)


def test_a_call_on_one_stream_never_waits_for_the_same_kernel_on_another(library, kernels):
    x, y, add = library.tensor([1] * 4), library.tensor([1] * 4), kernels["add"]
    with library.on(library.stream()):
        release = library.hold()
        for _ in range(3):
            add(x, x, 1, 4, **FOUR)
    with library.on(library.stream()), counting() as made:
        add(y, y, 1, 4, **FOUR)
        assert y.tolist() == [2] * 4
    assert (made["cuLaunchKernel"], made["cuGraphLaunch"]) == (1, 0)
    release()


def test_a_graph_that_the_driver_refuses_gives_way_to_a_plain_launch(library, kernels):
    x = library.tensor([1] * 4)
    kernels["add"](x, x, 1, 4, **FOUR)
    with refusing("cuGraphExecKernelNodeSetParams_v2"):
        kernels["add"](x, x, 1, 4, **FOUR)
    assert x.tolist() == [3] * 4
