"""`device.trace`."""

import itertools
import json

import numpy as np
import pytest
import trio

from hsastream import cli
from tests.kit import ONE, SOURCE
from tests.runtime.test_rpc import TALKERS


def load(path):
    """The events by phase, each with the name of its track."""
    events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    by_phase = {phase: [] for phase in "MXsfi"}
    for event in events:
        by_phase[event["ph"]].append(event | {"track": tracks.get(event["tid"])})
    for track in tracks:
        slices = [event for event in by_phase["X"] if event["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))
    return by_phase


async def test_a_trace_has_tracks_copies_arrows_and_marks(kit, tmp_path):
    device, path, name = kit.device, tmp_path / "é run.json", 'a "quoted" <name>\n'
    say = (await device.compile(SOURCE + TALKERS))["numbered"]
    x, y = await kit.ints(4), await kit.ints(4)
    async with device.open_stream(name) as one, device.open_stream("two", on_print=id) as two:
        await one.run(kit["nothing"], **ONE)
        with device.trace(path):
            await one.launch(kit["nothing"], **ONE)
            gate = await kit.hold(one)
            await kit.store(one, x, 1)
            await two.copy(y, x)
            await two.launch(device.graph([say.bind(7, **ONE), kit["nothing"].bind(**ONE)]))
            await gate.reached()
            await trio.sleep(0.01)
            gate.open()
            await two.wait_idle()
            await device.upload(np.zeros(3))
        with pytest.raises(RuntimeError, match="timing=True"):
            _ = (await one.run(kit["nothing"], **ONE)).duration
    trace = load(path)
    slices = {(event["track"], event["name"]): event for event in trace["X"]}
    assert set(slices) == {
        *((name, kernel) for kernel in ("nothing", "gate", "store")),
        *(("two", what) for what in ("copy device to device", "numbered", "nothing")),
        ("uploads and downloads", "upload"),
    }
    assert slices[name, "gate"]["dur"] > 9_000
    assert [(e["track"], e["ts"]) for e in trace["s"] + trace["f"]] == [
        (name, slices[name, "store"]["ts"]),
        ("two", slices["two", "copy device to device"]["ts"]),
    ]
    assert [(mark["track"], mark["args"]) for mark in trace["i"]] == [("two", {"text": "7 0\n"})]


async def test_a_trace_survives_an_exception_and_a_wrong_path_fails_first(kit, tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="absent"),
        kit.device.trace(tmp_path / "absent" / "x"),
    ):
        pytest.fail("the block ran")
    with pytest.raises(KeyError), kit.device.trace(tmp_path / "run.json"):
        async with kit.device.open_stream() as stream:
            await stream.run(kit["nothing"], **ONE)
            raise KeyError
    assert len(load(tmp_path / "run.json")["X"]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_the_demo_writes_one(backend, tmp_path):
    path = tmp_path / "demo.json"
    assert (
        cli.main(["demo", f"--device={backend}", "--tiles=8", "--size=32", f"--trace={path}"]) == 0
    )
    slices = load(path)["X"]
    assert len(slices) == 8 * 7
    assert len({event["track"] for event in slices}) == 4
