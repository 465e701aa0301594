"""The fake itself: how it is put in place, and the calls that no other test makes."""

import subprocess
import sys
from ctypes import byref, c_int, c_uint64

import pytest

import hsastream as hs
from tests import fake_cuda
from tests.fake_cuda.tensor import DEFAULT_STREAM, CudaError, call, create
from tests.kit import ROOT

FAKE = "Fake NVIDIA GPU"
NAMES = "import hsastream as hs; print([each.name for each in hs.devices()])"
DEVICE_MEMORY = 2


def test_a_launched_program_and_its_subprocesses_see_it(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    script = f"import subprocess, sys; {NAMES}; subprocess.run([sys.executable, '-c', {NAMES!r}])"
    command = [sys.executable, "-m", "tests.fake_cuda", "--", sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=ROOT, text=True).count(FAKE) == 2


def test_it_leaves_no_trace_where_the_real_driver_is_looked_for(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = f"""if True:
        from tests import fake_cuda
        {NAMES}
        with fake_cuda.installed():
            {NAMES}
        {NAMES}
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [FAKE in line for line in lines] == [False, True, False] and lines[0] == lines[2]


async def test_closing_a_device_undoes_what_opening_it_made(backend):
    async with hs.open_device(backend):
        pass
    with fake_cuda.counting() as made:
        async with hs.open_device(backend):
            pass
    assert made["cuStreamCreateWithPriority"] == made["cuStreamDestroy"] == 0  # they are reused
    assert made["cuGraphInstantiateWithFlags"] == made["cuGraphExecDestroy"] > 0


def row(target, source):
    """A CUDA_MEMCPY3D."""
    ends = [(0, 0, 0, 0, DEVICE_MEMORY, 0, each.address, 0, 0, 0, 0) for each in (source, target)]
    return (c_uint64 * 25)(*ends[0], *ends[1], 4 * target.size, 1, 1)


@pytest.mark.parametrize("edges", [0, 1])
def test_a_graph_keeps_only_the_order_of_its_edges(library, edges):
    x, y, z, other = (library.tensor([n]) for n in (1, 2, 3, 4))
    context, graph = create("cuDevicePrimaryCtxRetain", 0), create("cuGraphCreate", 0)
    first = create("cuGraphAddMemcpyNode", graph, None, 0, row(y, x), context)
    create("cuGraphAddMemcpyNode", graph, byref(c_uint64(first)), edges, row(z, y), context)
    executable, release = create("cuGraphInstantiateWithFlags", graph, 0), library.hold()
    call("cuGraphLaunch", executable, DEFAULT_STREAM)
    call("cuGraphExecMemcpyNodeSetParams", executable, first, row(y, other), context)
    release()
    assert (y.tolist(), z.tolist()) == ([1], [1 if edges else 2])
    call("cuGraphLaunch", executable, DEFAULT_STREAM)
    assert y.tolist() == [4]
    call("cuGraphExecDestroy", executable)
    call("cuGraphDestroy", graph)


def test_a_priority_is_clamped_to_the_range(library):
    least, greatest, given = c_int(), c_int(), c_int()
    call("cuCtxGetStreamPriorityRange", byref(least), byref(greatest))
    stream = create("cuStreamCreateWithPriority", 1, -100)
    call("cuStreamGetPriority", stream, byref(given))
    call("cuStreamDestroy_v2", stream)
    assert given.value == greatest.value < least.value


def test_a_copy_past_an_allocation_is_refused(library):
    with pytest.raises(CudaError, match="cuMemcpyAsync', 1"):
        library.tensor([1, 2]).copy_from(library.tensor([1]))
