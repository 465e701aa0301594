"""The compile cache never serves a stale or damaged binary, and never stops a compile."""

import errno
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hsastream import store
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.compiler import cache
from hsastream.compiler.base import Compiler, Image
from tests.conftest import require
from tests.kit import run_script, script_command, script_options


class Counting(Compiler):
    identity = "one"
    runs = 0

    def compile(self, source, options):
        self.runs += 1
        return Image(source.encode() * 100, {"k": "probe"})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HSASTREAM_CACHE_DIR", str(tmp_path / "caché dir"))
    return tmp_path / "caché dir" / "kernels"


def compiles(source="a", options=(), identity="one"):
    """Whether the compiler had to run."""
    compiler = Counting()
    compiler.identity = identity
    image = cache.compile_cached(compiler, source, options)
    assert image == Image(source.encode() * 100, {"k": "probe"})
    return compiler.runs == 1


def test_the_key_covers_source_options_and_compiler(folder):
    assert [compiles(), compiles()] == [True, False]
    assert all([compiles("b"), compiles(options=["-O1"]), compiles(identity="two")])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "spelling",
    [
        "-I{}",
        "-I|{}",
        "--include-path={}",
        "--include-path|{}",
        "-isystem|{}",
        "--include-directory={}",
    ],
)
def test_the_key_covers_headers_at_any_depth(folder, tmp_path, spelling):
    early, late = tmp_path / "early", tmp_path / "läte dir"
    (late / "sub").mkdir(parents=True)
    (late / "sub" / "outer.h").write_bytes(b'\xef\xbb\xbf#  include \\\r\n "inner.h"\r\n')
    (late / "sub" / "inner.h").write_text('#include "outer.h"\n1')
    options = [*spelling.format(early).split("|"), *spelling.format(late).split("|")]
    source = "#include <sub/outer.h>"
    assert [compiles(source, options), compiles(source, options)] == [True, False]
    (late / "sub" / "inner.h").write_text("2")
    assert compiles(source, options)
    (early / "sub").mkdir(parents=True)
    (early / "sub" / "outer.h").write_text("shadows the other")
    assert [compiles(source, options), compiles(source, options)] == [True, False]


def test_an_entry_covers_the_files_that_only_the_compiler_knows(folder, tmp_path):
    header = tmp_path / "usr/include/odd #$ name.h"
    header.parent.mkdir(parents=True)
    compiler = HostCompiler()
    compiler.command += f" -I{header.parent}"
    source = f'#include <{header.name}>\nextern "C" __global__ void NAME() {{}}'
    for name in ("first", "second"):
        header.write_text(f"#define NAME {name}\n")
        assert list(cache.compile_cached(compiler, source, []).probes) == [name]
    compiler.command = "false"
    assert str(header) in cache.compile_cached(compiler, source, []).includes


def test_an_include_through_a_macro_is_never_cached(folder):
    assert all(compiles("#include HEADER") for _ in range(2))


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-1], lambda d: d[:50] + b"?" + d[51:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(store.KERNELS, "most_bytes", 400)
    compiles("a"), compiles("b")
    (folder / "notes.txt").write_text("x" * 1000)
    (folder / f"{'0' * 64}.killed.part").write_text("x" * 100)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    assert [compiles("a"), compiles("c")] == [False, True]
    assert len(list(folder.iterdir())) == 3
    assert [compiles("a"), compiles("b")] == [False, True]


def test_a_folder_that_cannot_be_made_or_trusted_is_not_used(folder, tmp_path, monkeypatch):
    compiles()
    folder.chmod(0o777)
    assert compiles()
    (tmp_path / "file").touch()
    monkeypatch.setenv("HSASTREAM_CACHE_DIR", str(tmp_path / "file" / "below"))
    assert all([compiles(), compiles()])


def test_concurrent_writers_and_trimmers(folder, monkeypatch):
    monkeypatch.setattr(store.KERNELS, "most_bytes", 500)
    with ThreadPoolExecutor(8) as pool:
        assert any(pool.map(compiles, ["abcdefg"[i % 7] for i in range(400)]))
    assert not list(folder.glob("*.part"))


def test_processes_killed_in_the_middle_of_writing_leave_it_sound(folder):
    script = """
    import pathlib, signal
    from tests.compiler.test_cache import compiles
    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    compiles()
    """
    processes = [
        subprocess.Popen(script_command(script), **script_options("cpu")) for _ in range(3)
    ]
    assert [process.wait() for process in processes] == [-signal.SIGKILL] * 3
    assert len(list(folder.glob("*.part"))) == 3
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_has_become_read_only_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles()
    for name in ("tempfile.mkstemp", "pathlib.Path.touch"):
        monkeypatch.setattr(name, refuse)
    assert [compiles(), compiles("b"), compiles("b")] == [False, True, True]


@pytest.mark.parametrize("name", ["hsa", "cuda"])
def test_a_process_ends_only_after_a_compile_that_was_cancelled(name):
    script = """
    import threading, uuid
    from hsastream.compiler.rtc import RtcCompiler
    real, entered = RtcCompiler._call, threading.Event()

    def call(self, name, *arguments):
        if name == "CreateProgram" and armed:
            entered.set()
            threading.main_thread().join()  # it returns once Python has begun to end
        real(self, name, *arguments)
        if entered.is_set() and name.endswith("Program"):
            print(name, flush=True)

    async def main():
        global armed
        async with hs.open_device() as device, trio.open_nursery() as nursery:
            armed = True
            nursery.start_soon(device.compile, f"__global__ void k() {{}} // {uuid.uuid4()}")
            await trio.to_thread.run_sync(entered.wait)
            nursery.cancel_scope.cancel()

    armed, RtcCompiler._call = False, call
    trio.run(main)
    """
    assert run_script(require(name), script).stdout == "CreateProgram\nDestroyProgram\n"
