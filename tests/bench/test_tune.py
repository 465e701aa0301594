"""`hs.bench.tune`. Where speed decides, a case's time is what its `cost` argument says."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import subprocess
import sys
import weakref
from collections import Counter

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.bench import sampling, search
from hsastream.bench.builds import Build
from hsastream.native._launch import unwrap
from hsastream.stable import code_text, stable_text
from tests import loops
from tests.kit import ONE, run_script, script_command, script_options

pytestmark = pytest.mark.usefixtures("tunings")

PUT = 'extern "C" __global__ void put(int* out, int value, float cost) { *out = value; }'


@pytest.fixture
def bursts(monkeypatch):
    """Counts the bursts of each cost."""
    counts, real = Counter(), sampling.Sampler._burst

    async def burst(self):
        cost = unwrap(self._target).contents[2]
        counts[cost] += 1
        return tuple(cost for _ in await real(self))

    monkeypatch.setattr(sampling.Sampler, "_burst", burst)
    monkeypatch.setattr(hs.bench.tuning, "Settings", lambda **k: sampling.Settings(warmup=0, **k))
    return counts


@pytest.fixture
async def cpu():
    async with hs.open_device("cpu") as device:
        yield device


async def test_the_fastest_right_case_wins_and_the_data_stays(device, bursts):
    put, out = (await device.compile(PUT))["put"], await device.upload(np.int32([7]))

    async def case(cost):
        if cost == 0.5:
            await device.compile("not C++")
        return put.bind(out, 1 if cost < 2 else 5, cost, **ONE)

    axes = {"cost": [9.0, 0.1, 0.5, 1.0, 1.5, 2.01, 2.0, 2.6, 5.0]}
    options = {"axes": axes, "where": lambda cost: cost != 0.1, "check": lambda got: got == 5}
    assert await hs.bench.tune(device, case, **options) == {"cost": 2.0}
    assert await out.download() == [7]
    # One burst warms a case up. Clear losers then get one round, and close ones more.
    assert (bursts[0.1], bursts[9.0], bursts[5.0], bursts[2.6]) == (0, 2, 2, 3)
    assert bursts[2.01] > 10
    bursts.clear()
    assert await hs.bench.tune(device, case, **options) == {"cost": 2.0}
    assert not bursts


async def test_each_change_tunes_again_and_earlier_answers_stay(cpu, bursts, tmp_path, monkeypatch):
    (header := tmp_path / "value.h").write_text("#define VALUE 1")
    sources = {1.0: '#include "value.h"\n' + PUT, 2.0: PUT, 3.0: PUT}
    given = {"axes": {"cost": [3.0, 1.0, 2.0]}}
    size, limit = 1, 9

    async def case(cost):
        module = await cpu.compile(sources[cost], [f"-I{tmp_path}"])
        return module["put"].bind(cpu.zeros(size, np.int32), 1, cost, **ONE)

    def allowed(cost):
        return cost < limit

    async def tunes(case=case, **changes):
        """Whether it tried anything. A second call never does."""
        tried = []
        for _ in range(2):
            bursts.clear()
            assert await hs.bench.tune(cpu, case, **given | changes) == {"cost": 1.0}
            tried.append(bool(bursts))
        assert not tried[1]
        return tried[0]

    assert await tunes()
    assert await tunes(axes={"cost": [1.0, 2.0]})
    assert await tunes(key=(4, np.dtype("f4"), {"a", "b"}))
    assert await tunes(check=lambda got: got == 1)
    assert await tunes(case=lambda cost: case(cost))
    assert await tunes(where=allowed)
    limit = 3
    assert await tunes(where=allowed)
    size = 2
    assert await tunes()
    assert not await tunes(key=[np.int64(4), np.dtype("f4"), {"b", "a"}])  # it stands for the size
    size = 1
    assert not await tunes()
    header.write_text("#define VALUE 2")
    assert await tunes()
    sources[1.0] += "// the winner's"
    assert await tunes()
    sources[2.0] = sources[3.0] = "a loser's, which is broken"
    assert await tunes()
    sources[2.0] = sources[3.0] = PUT
    assert await tunes()
    identity = HostCompiler.identity.func
    monkeypatch.setattr(HostCompiler, "identity", property(lambda self: identity(self) + "newer"))
    assert await tunes()
    monkeypatch.setattr(hs.Device, "name", "another model")
    assert await tunes()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"\x7f"])
async def test_a_damaged_entry_is_tuned_again(cpu, bursts, tunings, damage):
    put, out = (await cpu.compile(PUT))["put"], cpu.zeros(1, np.int32)

    async def tunes():
        bursts.clear()
        axes = {"cost": [2.0, 1.0]}
        best = await hs.bench.tune(cpu, lambda cost: put.bind(out, 1, cost, **ONE), axes=axes)
        assert best == {"cost": 1.0}
        return bool(bursts)

    assert await tunes()
    entries = list(tunings.iterdir())
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
        assert [await tunes(), await tunes()] == [True, False]


@pytest.mark.parametrize("batch", [1, 8])
async def test_no_case_wins_on_an_answer_that_the_outputs_held(device, bursts, monkeypatch, batch):
    monkeypatch.setattr(search, "builders", lambda: batch)
    source = """__global__ void halve(float* y, float* x, float count) {
        for (int i = 0; i < count; i++) y[i] = x[i] / 2 + count * 1e-6f;
    }
    __global__ void clamp(float* y, float* x, float cost) { y[0] = min(y[0], x[0]); }"""
    module, x = await device.compile(source), await device.upload(np.full(8, 6, np.float32))
    y = await device.upload(np.full(8, 3, np.float32))

    def case(name, count):
        return module[name].bind(y, x, float(count), **ONE)

    def options(name):
        axes = {"name": [name], "count": range(1, 9)}
        return {"axes": axes, "check": lambda got, _: np.allclose(got, 3)}

    assert (await hs.bench.tune(device, case, **options("halve")))["count"] == 8
    report = await hs.bench.sweep(device, case, **options("halve"), warmup=0, max_time=0)
    assert ["held the answer" in row.note for row in report] == [True] * 7 + [False]
    # Every case reads its output, so that none is to blame for needing it.
    assert (await hs.bench.tune(device, case, **options("clamp")))["count"] == 1
    assert (await y.download() == 3).all()


async def test_a_stricter_check_tunes_again(cpu, bursts):
    put, out = (await cpu.compile(PUT))["put"], cpu.zeros(1, np.int32)

    def case(value):
        return put.bind(out, value, float(value), **ONE)

    for least in (1, 2):
        check = functools.partial(lambda got, least: got >= least, least=least)
        best = await hs.bench.tune(cpu, case, axes={"value": [1, 2]}, check=check)
        assert (best, await out.download()) == ({"value": least}, [0])


@pytest.mark.parametrize("key", [None, "any size"])
async def test_no_winner_is_recalled_for_a_problem_that_it_gets_wrong(device, bursts, key):
    source = """__global__ void tiles(int* out, int n, float cost, int tile) {
        for (int i = 0; i < n / tile * tile; i++) out[i] = 1;
    }"""
    tiles, out, checked = (await device.compile(source))["tiles"], device.zeros(12, np.int32), []

    async def tune(n):
        """The tile, and whether it timed and checked anything."""

        def case(tile):
            return tiles.bind(out, n, 4 / tile, tile, **ONE)

        def check(got):
            checked.append(n)
            return got[:n] == 1

        bursts.clear(), checked.clear()
        best = await hs.bench.tune(device, case, axes={"tile": [1, 4]}, key=key, check=check)
        return best["tile"], bool(bursts), bool(checked)

    found = [await tune(n) for n in (8, 12, 7)]
    assert found == [(4, True, True), (4, key is None, True), (1, True, True)]
    assert [await tune(n) for n in (8, 12, 7)] == [(tile, False, False) for tile, *_ in found]


async def test_a_problem_is_its_values_dtypes_and_alignment_but_no_address(device):
    source = """struct View { const void* data; int n; };
    __global__ void use(void* out, View view, unsigned long address) {}"""
    use, kept = (await device.compile(source))["use"], []

    def build(n=1, dtype=np.int32, start=0, grid=1):
        kept.append(x := device.zeros(8, dtype)[start : start + 4])
        bound = use.bind(x, hs.placeholder("view"), x.address, grid=grid, block=1)
        return Build.of(hs.bench.Case(device.graph([bound]).bind(view=(x, n))))

    assert build() == build()
    assert len({build(), build(n=2), build(start=1), build(grid=2)}) == 4
    assert build().code != build(dtype=np.float32).code


def test_values_and_functions_that_differ_have_different_keys():
    class Tile:
        def __init__(self, size):
            self.size, self.cycle = size, self

    @dataclasses.dataclass
    class Hidden:
        size: int = dataclasses.field(repr=False)

    for make in (Tile, Hidden, np.arange, lambda size: functools.partial(min, size)):
        assert stable_text(make(1)) == stable_text(make(1)) != stable_text(make(2))

    def as_object(function):
        return type("Case", (), {"__call__": function})()

    for wrap in (functools.partial, functools.cache, contextlib.contextmanager, as_object):
        one, same, other = map(wrap, [lambda a, b: a, lambda a, b: a, lambda b, a: b])
        assert code_text(one) == code_text(same) != code_text(other)


@loops.each
async def test_two_tasks_may_tune_on_the_same_buffers(cpu):
    source = 'extern "C" __global__ void add(int* out) { *out += 1; }'
    add, out = (await cpu.compile(source))["add"], cpu.zeros(1, np.int32)

    async def tune(key):
        options = {"axes": {"n": [key]}, "check": lambda got: got == 1}
        assert await hs.bench.tune(cpu, lambda: add.bind(out, **ONE), **options) == {"n": key}

    await unwrap(cpu).caller().run_all(functools.partial(tune, key) for key in range(3))
    assert await out.download() == [0]


@loops.each
async def test_a_case_and_a_check_may_tune_while_another_task_waits_its_turn(cpu):
    source = 'extern "C" __global__ void add(int* out) { *out += 1; }'
    add, out = (await cpu.compile(source))["add"], cpu.zeros(1, np.int32)
    bound, run_all, seen = add.bind(out, **ONE), unwrap(cpu).caller().run_all, []
    quick, keys = {"warmup": 0, "max_time": 0}, itertools.count()

    async def inner():
        await hs.bench.tune(
            cpu, lambda: bound, axes={}, key=next(keys), check=lambda y: seen.append(y)
        )

    async def case():
        await hs.bench.measure(cpu, add.bind(cpu.zeros(1, np.int32), **ONE), **quick)
        return bound

    async def check(got):
        await run_all([inner, inner])
        return [got, await out.download()] == [1, 1]

    async def outer():
        assert (await hs.bench.sweep(cpu, case, axes={}, check=check, **quick)).best

    await run_all([outer, outer])
    assert (seen, await out.download()) == ([2] * 4, [0])


@pytest.mark.parametrize("run", [hs.bench.tune, functools.partial(hs.bench.sweep, max_time=0)])
async def test_failed_cases_do_not_pile_up_their_memory(cpu, run, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1))
    put, arrays, alive = (await cpu.compile(PUT))["put"], [], []

    def case(n):
        arrays.append(weakref.ref(data := np.zeros(n + 1)))
        alive.append(sum(each() is not None for each in arrays))
        assert data.size == 1
        return put.bind(cpu.zeros(1, np.int32), 1, 0, **ONE)

    gc.disable()
    try:
        await run(cpu, case, axes={"n": range(40)})
    finally:
        gc.enable()
    assert len(alive) == 40 and max(alive) <= 5  # a batch, and the first failure


def test_processes_share_the_store(tmp_path):
    script = f"""
    async def main():
        async with hs.open_device() as device:
            put, out = (await device.compile({PUT!r}))["put"], device.zeros(1, np.int32)
            built = []

            def case(value):
                built.append(value)
                return put.bind(out, value, 0, **ONE)

            options = dict(axes=dict(value=range(4)), key={{"a", "b", "c"}})
            best = await hs.bench.tune(device, case, check=lambda y: y[0] in {{2, "x"}}, **options)
            print(best, len(built))

    trio.run(main)
    """
    env = os.environ | {"HSASTREAM_CACHE_DIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, **script_options("cpu", env)}
    both = [subprocess.Popen(script_command(script), **options) for _ in range(2)]
    assert [each.communicate()[0][:12] for each in both] == ["{'value': 2}"] * 2
    assert run_script("cpu", script, env=env).stdout == "{'value': 2} 1\n"


async def test_a_search_finds_the_best_of_a_vast_space_in_few_trials(bursts, monkeypatch):
    """Its time is up after 150 of the 100,000 combinations."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    built = []

    async def case(device, a, b, c, kind):
        built.append((a, b, c, kind))
        cost = 1.0 + abs(a - 21) + abs(b - 8) + abs(c - 30) + 10 * (kind != "y")
        return put.bind(out, 1, cost, **ONE)

    async def batch(self, times):
        if len(times) >= 150:
            raise TimeoutError
        return await real_batch(self, times)

    async def run_for(self, seconds, function):
        with contextlib.suppress(TimeoutError):
            await function()
        return False

    real_batch = search.Guided.batch
    monkeypatch.setattr(search.Guided, "batch", batch)
    axes = {"a": range(25), "b": range(25), "c": range(40), "kind": list("wxyz")}
    async with hs.open_device("cpu") as device:
        monkeypatch.setattr(type(unwrap(device).caller()), "run_for", run_for)
        put, out = (await device.compile(PUT))["put"], device.zeros(1, np.int32)
        options = {"axes": axes, "where": lambda a, b: (a + b) % 2}
        await hs.bench.tune(device, case, max_time=600, **options)
        assert len(set(built)) == len(built) and all((a + b) % 2 for a, b, *_ in built)
        assert min(bursts) <= 3  # 0.02% of the valid cases cost so little
        bursts.clear()
        await hs.bench.tune(device, case, max_time=300, **options)
        assert not bursts
        await hs.bench.tune(device, case, max_time=900, **options)
        assert bursts
        with pytest.raises(hs.ArgumentError, match="more than 10,000 cases: give max_time"):
            await hs.bench.tune(device, case, **options)


@loops.each
async def test_a_search_ends_with_its_time_or_with_its_space(cpu, bursts, capfd):
    put, out = (await cpu.compile(PUT))["put"], cpu.zeros(1, np.int32)

    def case(cost, **_):
        return put.bind(out, 1, float(cost), **ONE)

    vast = {"cost": [1], **{name: range(1000) for name in "abcdefgh"}}
    assert (await hs.bench.tune(cpu, case, axes=vast, max_time=0)).keys() == vast.keys()
    assert bursts[1] == 2 * max(search.builders(), 4)  # a batch warms up, and takes one round
    small = {"axes": {"cost": range(30, 0, -1)}, "where": lambda cost: cost % 3 == 0}
    bursts.clear()
    assert await hs.bench.tune(cpu, case, max_time=600, **small) == {"cost": 3}
    assert set(bursts) == set(range(3, 31, 3))
    bursts.clear()
    assert await hs.bench.tune(cpu, case, **small) == {"cost": 3}
    assert not bursts
    assert capfd.readouterr() == ("", "")


@loops.each
async def test_a_cancelled_tuning_keeps_nothing_and_changes_nothing(kit, tunings):
    out = await kit.device.upload(np.int32([7]))

    def case(value):
        return kit["store"].bind(out, value, 1, **ONE)

    async with loops.cancel_scope() as scope:
        await hs.bench.tune(kit.device, case, axes={"value": [1]}, check=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert (await out.download(), list(tunings.iterdir())) == ([7], [])


async def test_a_case_that_finds_no_memory_in_a_batch_is_tried_alone(cpu, bursts):
    put, out, built = (await cpu.compile(PUT))["put"], cpu.zeros(1, np.int32), []

    def case(cost):
        built.append(cost)
        if built.count(1.0) == 1 and cost == 1.0:
            raise hs.OutOfMemory("the others have it")
        return put.bind(out, 1, cost, **ONE)

    assert await hs.bench.tune(cpu, case, axes={"cost": [2.0, 1.0]}) == {"cost": 1.0}


async def test_what_cannot_be_tuned_is_refused(cpu, monkeypatch):
    put, out = (await cpu.compile(PUT))["put"], cpu.zeros(1, np.int32)

    async def tune(**changes):
        def case(block):
            return put.bind(out, 1, 0, grid=1, block=block)

        await hs.bench.tune(cpu, case, **{"axes": {"block": [4096, 8192]}} | changes)

    with pytest.raises(hs.GeometryError) as caught:
        await tune()
    assert caught.value.__notes__ == ["None of the 2 cases worked. This is from case block=4096."]
    for changes, message in [
        ({"key": object()}, "same in every process"),
        ({"key": [np.zeros(3)]}, "ndarray"),
        ({"where": lambda: False}, "rules out every"),
        ({"where": lambda: False, "max_time": 1}, "rules out every"),
        ({"where": lambda blocks: True}, "`where` takes .blocks., but is given .*: block"),
        ({"where": tune}, "plain function"),
        ({"check": 3}, "`check` must be a function"),
        ({"axes": {"block": []}}, "from 1 to"),
        ({"axes": {"block": range(101), "a": range(100)}, "where": lambda a: True}, "max_time"),
        ({"axes": {"block": [1], "blok": [1, 2]}}, r"'blok' changes nothing.*takes \(block\)"),
        ({"max_time": -1}, "max_time must be"),
    ]:
        with pytest.raises(hs.ArgumentError, match=message):
            await tune(**changes)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(hs.Error, match='the extra "tune"'):
        await tune(max_time=1)


def test_a_case_that_loses_the_device_is_named(fake_driver):
    script = """
    async def main():
        async with open_kit(None) as kit:
            def case(name):
                return kit[name].bind(**ONE)

            await hs.bench.tune(kit.device, case, axes={"name": ["nothing", "trap"]})

    trio.run(main)
    """
    assert "case name=trap lost the device" in run_script(fake_driver, script, status=1).stderr
