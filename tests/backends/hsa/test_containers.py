"""Bundles and host libraries through `device.load`, and the files that it must refuse."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from trio.lowlevel import start_thread_soon

import hsastream as hs
from hsastream.amdgpu.target import Target
from tests import toolchain
from tests.amdgpu.binaries import (
    adder,
    assembled,
    bundle,
    clang_bundle,
    code,
    compressed,
    host_file,
)
from tests.conftest import require


@pytest.fixture
def backend():
    return require("hsa")


@pytest.fixture
def arch(device):
    processor = Target.parse(device.arch).processor
    if not toolchain.clang_knows(processor):
        pytest.skip(f"the clang that builds these binaries is older than {processor}")
    return processor


@pytest.fixture
def foreign(arch):
    return "gfx908" if arch == "gfx906" else "gfx906"


@contextmanager
def counting_calls(by_thread):
    """On this thread, and in the jobs that Trio's worker threads begin meanwhile."""

    def count(*_):
        by_thread[threading.get_ident()] += 1

    def counted(function):
        sys.setprofile(count)
        try:
            return function()
        finally:
            sys.setprofile(None)

    def start(function, *args, **options):
        start_thread_soon(partial(counted, function), *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trio.lowlevel.start_thread_soon", start)
        patch.setattr("trio._threads.start_thread_soon", start)
        sys.setprofile(count)
        try:
            yield
        finally:
            sys.setprofile(None)


async def total(device, module, *names):
    value, result = device.empty(1, np.int32), np.empty(1, np.int32)
    async with device.open_stream() as stream:
        await stream.fill(value, 0)
        for name in names:
            await stream.launch(module[name], value, grid=1, block=1)
        await stream.copy(result, value)
    return result[0]


@pytest.mark.parametrize("compress", [False, True])
async def test_a_bundle_runs(device, arch, foreign, compress):
    binary = clang_bundle(foreign, arch, compress=compress)
    module = await device.load(binary)
    assert await total(device, module, "add") == 1
    (own,) = (each for each in hs.inspect(binary) if each.target.endswith(arch))
    assert module["add"].info == own.kernels["add"]


@pytest.mark.parametrize("compress", [False, True])
async def test_every_translation_unit_of_a_library_runs(device, arch, foreign, compress, tmp_path):
    (tmp_path / "lib.so").write_bytes(host_file(foreign, arch, compress=compress))
    module = await device.load(tmp_path / "lib.so")
    assert await total(device, module, "first", "second", "second") == 21


async def test_an_unreadable_entry_for_another_target_is_passed_over(device, arch, foreign):
    plain = bundle({foreign: b"junk", arch: code(arch, source=adder(amount=7))})
    assert await total(device, await device.load(compressed(plain, 3, "zlib")), "add") == 7


async def test_a_file_for_another_processor_is_refused(device, arch, foreign):
    for binary in (code(foreign), clang_bundle(foreign), host_file(foreign)):
        with pytest.raises(hs.LoadError, match=f"{foreign}.* is {arch}.*--offload-arch={arch}"):
            await device.load(binary)


async def test_the_other_xnack_setting_is_refused(device, arch):
    if not arch.startswith("gfx9"):
        pytest.skip(f"{arch} has no xnack setting")
    refusals = []
    for setting in "+-":
        try:
            await device.load(code(f"{arch}:xnack{setting}"))
        except hs.LoadError as error:
            refusals.append((setting, str(error)))
    ((setting, message),) = refusals
    built, _, advice = message.partition("--offload-arch=")
    assert f"{arch}:xnack{setting}" in built
    assert advice.startswith(arch) and f"xnack{'-' if setting == '+' else '+'}" in advice


async def test_loading_is_linear_and_off_the_event_loop(device, arch):
    """Counts Python's calls, which a busy machine does not change."""

    async def calls(count):
        binary, by_thread = bytearray(assembled(count, target=arch)), Counter()
        with counting_calls(by_thread):
            module = await device.load(binary)
        assert len(set(module)) == count
        return by_thread.pop(threading.get_ident()), by_thread.total()

    (few_here, few), (many_here, many) = await calls(50), await calls(500)
    assert 3 * few < many < 11 * few
    assert many_here < few_here + 1000


async def test_a_truncated_file_is_refused_and_the_device_goes_on(device, arch):
    with pytest.raises(hs.LoadError, match=f"for {arch}.*truncated.*--offload-arch={arch}"):
        await device.load(code(arch)[:-100])
    for binary in (clang_bundle(arch), clang_bundle(arch, compress=True), host_file(arch)):
        with pytest.raises(hs.LoadError, match="truncated"):
            await device.load(binary[:-100])
    assert await total(device, await device.load(code(arch)), "add") == 1
