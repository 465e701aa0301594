"""The `hsastream` command."""

import re
from pathlib import Path

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream import cli
from hsastream.cli import demo


def test_the_demo_checks_its_result(backend, capsys, monkeypatch):
    arguments = ["demo", "--device", backend, "--tiles", "6", "--size", "37"]
    assert cli.main(arguments) == 0
    assert "matches NumPy" in capsys.readouterr().out
    monkeypatch.setattr(demo, "reference", lambda tile: (tile, np.zeros(256)))
    assert cli.main(arguments) == 1
    assert "6 tiles differ" in capsys.readouterr().out


@pytest.mark.surroundings
def test_devices_has_a_line_for_each_backend(backend, capsys):
    assert cli.main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0].partition(":")[0] for line in lines} == {"hsa", "cuda", "cpu"}
    assert any(line.startswith(f"{backend}:0") for line in lines)


@pytest.mark.surroundings
def test_verbose_devices_agree_with_the_open_device(backend, capsys):
    async def warp_size():
        async with hs.open_device(backend) as device:
            return device.limits.warp_size

    assert cli.main(["devices", "--verbose"]) == 0
    sections = re.findall(rf"^{backend}:.*\n((?: .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    facts = dict(re.findall(r"^ +(\S+(?: size)?) +(.*)", sections[0] + sections[-1], re.MULTILINE))
    assert int(facts.get("wave size") or facts["warp size"]) == trio.run(warp_size)
    assert re.match(r"[1-9]\d* for streams", facts["queues"]) and facts["target"]
    files = {"hsa": ["ROCr", "hiprtc"], "cuda": ["driver", "NVRTC"], "cpu": ["compiler"]}
    for name in files[backend]:
        path, version = facts[name].split(" (", 1)
        assert Path(path).is_file() and re.search(r"\d+\.\d+", version)


@pytest.mark.surroundings
def test_a_missing_compiler_is_part_of_the_report(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["devices", "--verbose"]) == 0
    assert re.search(r"compiler +unavailable: .*no-such-compiler", capsys.readouterr().out)


def test_a_wrong_device_name_is_one_line(capsys):
    assert cli.main(["demo", "--device", "tpu"]) == 2
    assert capsys.readouterr().err.startswith("hsastream: no device is named 'tpu'")
