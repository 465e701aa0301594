"""`backend` and `device` run a test on every backend."""

import functools
import inspect
import os
import re
import signal

import pytest
import structlog

import hsastream as hs
from hsastream import backends, store
from hsastream.amdgpu.grids import needs_gws
from hsastream.backends.hsa import slots
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.runtime import shared_runtime
from hsastream.backends.hsa.visibility import visible_gpus
from tests import loops, vgpu
from tests.kit import Kit
from tests.vgpu.plugin import (  # noqa: F401
    pytest_configure,
    pytest_runtest_call,
    pytest_runtest_teardown,
)

pytest_plugins = ["tests.fake_cuda.plugin"]

REQUIRED_IN_CI = ("cpu", "hsa")


@functools.cache
def _unavailable(name):
    return backends.availability(name).reason


def require(name):
    """Skips the test without this backend, or fails it if CI must have the backend."""
    if reason := _unavailable(name):
        if os.environ.get("CI") == "true" and name in REQUIRED_IN_CI:
            pytest.fail(f"CI needs the {name} backend: {reason}")
        pytest.skip(f"no {name}: {reason}")
    return name


def require_wave(lanes):
    """Skips the test unless `hsa` has such waves: 64 lanes on the virtual GPU, 32 on a Radeon."""
    require("hsa")
    if (own := visible_gpus(shared_runtime())[0].number(Hsa.AGENT_INFO_WAVEFRONT_SIZE)) != lanes:
        pytest.skip(f"it needs a wave of {lanes} lanes, and this GPU's has {own}")


def require_cooperation(device):
    if device.backend == "hsa" and needs_gws(device.arch.partition(":")[0]):
        pytest.skip(f"hsa has no cooperative launches on {device.arch}")


def require_triton_target(device):
    if re.match("gfx(8|90[029c]|10)", device.arch):
        pytest.skip(f"Triton does not compile for {device.arch}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(len(os.sched_getaffinity(0)), 5)  # they may all share one GPU


def pytest_itemcollected(item):
    if {"backend", "surviving"} & set(item.fixturenames):
        item.add_marker("conformance")


def pytest_generate_tests(metafunc):
    """A whole file's `loops` mark is for its async tests."""
    test = metafunc.definition
    own = any(mark.name == "loops" for mark in test.own_markers)
    mark = test.get_closest_marker("loops")
    if own or (mark and inspect.iscoroutinefunction(metafunc.function)):
        metafunc.parametrize("_loop", mark.args, indirect=True)


@pytest.fixture(autouse=True)
def _loop(request):
    with pytest.MonkeyPatch.context() as patch:
        if name := getattr(request, "param", None):
            patch.setenv(loops.VARIABLE, name)
        yield name


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, values = getattr(pyfuncitem.module, pyfuncitem.originalname), pyfuncitem.funcargs
    if values["_loop"] in (None, "trio") or not inspect.iscoroutinefunction(test):
        return None
    wanted = {name: values[name] for name in inspect.signature(test).parameters if name in values}
    loops.run(loops.call_with_fixtures, test, wanted)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    """pytest-trio drops the reason for a skip inside an async test."""
    if call.excinfo and call.excinfo.errisinstance(pytest.skip.Exception):
        skip = call.excinfo.value
        if isinstance(first := skip.__context__, BaseExceptionGroup) and not skip.msg:
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            skip.msg = first.msg


@pytest.fixture(scope="session", autouse=True)
def _environment(pytestconfig):
    """Keeps the user's own cache out of it, yet lets a second run skip the compiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HSASTREAM_CACHE_DIR", str(pytestconfig.rootpath / "build" / "test-cache"))
        patch.delenv("HSASTREAM_DEVICE", raising=False)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # or each subprocess starts a pool that spins
        yield


@pytest.fixture(autouse=True)
def _quiet_logs():
    """`capture_logs` leaves structlog configured, so that later tests would print each event."""
    yield
    structlog.reset_defaults()


@pytest.fixture
def tunings(tmp_path, monkeypatch):
    """The folder of an empty tuning store. Compiles stay cached."""
    monkeypatch.setattr(store.TUNINGS, "name", str(tmp_path / "tunings é"))
    return tmp_path / "tunings é"


@pytest.fixture(scope="session", autouse=True)
def _enough_queues():
    """Tests hold several streams at once, which a small GPU's default does not allow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "hip_loaded", lambda: False)  # as an earlier test may have loaded it
        if not vgpu.active():
            patch.setattr(slots, "queue_slots", lambda _: 24)  # beyond its own, queues take turns
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell starts background jobs with Ctrl-C ignored, which our subprocesses would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "hsa", "cuda", "fake"])
def backend(request):
    if request.param == "fake":
        return request.getfixturevalue("fake_driver")
    return require(request.param)


@pytest.fixture(params=["cpu", "hsa"])
def surviving(request):
    """The backends on which a trap fails one stream. On `cuda` it loses the device."""
    return require(request.param)


@pytest.fixture
async def device(backend):
    async with hs.open_device(backend) as device:
        yield device


@pytest.fixture
async def kit(device):
    """The common kernels, and gates that open when the test ends."""
    with await Kit.load(device) as kit:
        yield kit


@pytest.fixture
def retiring_environment():
    """For a subprocess that launches a great deal: a virtual GPU completes its kernels unrun."""
    return vgpu.environment(retire_only=True) if vgpu.active() else None
