"""The direct call on NumPy arrays."""

import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hsastream as hs
from hsastream.compiler.unit import Unit
from tests import loops
from tests.interop.direct import KERNELS, ONE, SOURCE, add
from tests.kit import run_script

IMPORTS = "from tests.interop.direct import KERNELS, add\n"


def ints(*values):
    return np.array(values, np.int32)


def added(plus=1, kernel=add):
    y = ints(0, 0, 0)
    assert kernel(ints(1, 2, 3), y, plus, 3, grid=hs.cover(3)) is None
    return y.tolist()


def test_it_has_finished_when_it_returns_and_holds_nothing():
    y = np.zeros(100_000, np.int32)
    add(None, y, 7, y.size, grid=hs.cover(y.size))
    assert (y == 7).all()
    gone = weakref.ref(y)
    del y
    assert gone() is None


def test_an_empty_grid_does_nothing():
    add(ints(), ints(), 1, 0, grid=hs.cover(0))


def test_structs_instances_and_options():
    x, y = ints(1, 2), ints(0, 0)
    KERNELS["pair"]((x, y, 5), grid=1, block=2)
    assert y.tolist() == [6, 7]
    KERNELS["put<3>"](y, **ONE)
    assert y[0] == 13


def test_a_file_with_a_header(tmp_path):
    (path := tmp_path / "k.cu").write_text('#include "n.h"\n__global__ void k(int* y) { *y = N; }')
    (tmp_path / "n.h").write_text("#define N 4")
    kernel, y = hs.jit(path)["k"], ints(0)
    kernel(y, **ONE)
    assert y[0] == 4


def test_equal_source_is_compiled_once(monkeypatch):
    added()
    monkeypatch.delattr(Unit, "compile")
    assert added(2, hs.jit(SOURCE, ("-DMORE=10",), instances=("put<3>",))["add"]) == [3, 4, 5]


def test_refusals():
    x, frozen = ints(1, 2, 3, 4), ints(1)
    frozen.flags.writeable = False
    for args, reason in [
        ((x, x.astype(np.float32), 1, 1), r"add, parameter 2 \(int\* y\).*float32"),
        ((x, frozen, 1, 1), "read-only"),
        ((x[::2], x, 1, 1), "contiguous"),
        ((x, x, 1), "takes 4 arguments"),
    ]:
        with pytest.raises(hs.ArgumentError, match=reason):
            add(*args, **ONE)
    add(frozen, x, 1, 1, **ONE)
    with pytest.raises(hs.GeometryError, match="grid"):
        add(x, x, 1, 1)
    with pytest.raises(hs.LoadError, match="subtract"):
        KERNELS["subtract"](x, **ONE)
    with pytest.raises(hs.CompileError, match="nonsense"):
        hs.jit("__global__ void k() { nonsense; }")["k"](**ONE)
    with pytest.raises(hs.ArgumentError, match="options must be a list"):
        hs.jit(SOURCE, "-O2")
    with pytest.raises(hs.ArgumentError, match="name is a str"):
        list(KERNELS)


@loops.each
async def test_it_works_in_a_loop_and_refuses_buffers():
    async with hs.open_device("cpu") as device:
        assert added() == [2, 3, 4]
        with pytest.raises(hs.ArgumentError, match=r"got an hs\.Buffer"):
            add(None, device.zeros(1, np.int32), 1, 1, **ONE)


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(added, range(200))) == [[n + 1, n + 2, n + 3] for n in range(200)]


def test_printf_with_no_tensor(capsys):
    KERNELS["say"](None, **ONE)
    assert capsys.readouterr().out == "x is -1\n"


def test_a_call_from_within_a_call_is_refused(monkeypatch):
    class Calling:
        def write(self, text):
            added()

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Calling())
        with pytest.raises(RuntimeError, match="in another"):
            KERNELS["say"](None, **ONE)
    assert added() == [2, 3, 4]


def test_a_fault_is_raised_and_spoils_nothing():
    x, insist = ints(0), KERNELS["insist"]
    with pytest.raises(hs.KernelFault, match=r"(?s)kernel insist failed.*`\*x`") as caught:
        insist(x, **ONE)
    assert (caught.value.kernel, caught.value.candidates) == (insist, ())
    x[0] = 1
    insist(x, **ONE)
    with pytest.raises(hs.KernelFault, match="no handlers for hs_call"):
        KERNELS["ask"](x, **ONE)
    assert added() == [2, 3, 4]


def test_checking(monkeypatch):
    monkeypatch.setenv("HSASTREAM_CHECK", "1")
    x = ints(0, 0, 0, 0)
    with pytest.raises(hs.KernelFault, match=r"(?s)out-of-bounds.*launched at.*add\(None, x\[:3\]"):
        add(None, x[:3], 1, 4, grid=1, block=4)
    with pytest.raises(hs.KernelFault, match="race"):
        KERNELS["race"](x, grid=1, block=64)
    KERNELS["count"](x, **ONE)
    assert added() == [2, 3, 4]


def test_pickles_work_in_a_process_that_exits_with_nothing_closed():
    assert pickle.loads(pickle.dumps(add)) is add
    script = f"""
        import pickle
        module, add = pickle.loads({pickle.dumps((KERNELS, add))!r})
        module["put<3>"](y := np.zeros(1, np.int32), **ONE)
        add(y, y, 1, 1, **ONE)
        print(y, "torch" in sys.modules)"""
    result = run_script("cpu", script)
    assert (result.stdout, result.stderr) == ("[14] False\n", "")


def test_a_child_goes_on_though_another_thread_was_in_a_call():
    script = """
import threading
gate, y = np.zeros(2, np.int32), np.zeros(1, np.int32)
KERNELS["count"](y, **ONE)
(holder := threading.Thread(target=lambda: KERNELS["hold"](gate, **ONE))).start()
while not gate[1]:
    os.sched_yield()
if not (child := os.fork()):
    KERNELS["count"](y, **ONE)
    sys.exit(int(y[0]))
gate[0] = 1
holder.join()
KERNELS["count"](y, **ONE)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), y[0])"""
    assert run_script("cpu", IMPORTS + script).stdout == "2 2\n"


@pytest.mark.parametrize("ends", [True, False])
def test_ctrl_c(ends):
    script = f"""
import signal, threading
from hsastream.engine import leftovers
gate, y = np.zeros(2, np.int32), np.zeros(1, np.int32)

def interrupt():
    while not gate[1]:
        os.sched_yield()
    os.kill(os.getpid(), signal.SIGINT)

def handle(*_):
    gate[0] = {ends}
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, handle)
threading.Thread(target=interrupt).start()
try:
    KERNELS["hold"](gate, **ONE)
except KeyboardInterrupt:
    add(y, y, 5, 1, **ONE)
while leftovers._kept:  # until the kernel that never ends has been stopped, and its engine freed
    os.sched_yield()
print(y)"""
    assert run_script("cpu", IMPORTS + script).stdout == "[5]\n"
