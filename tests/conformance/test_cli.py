"""The `hsastream` command."""

import numpy as np

from hsastream import cli
from hsastream.cli import demo


def test_the_demo_checks_its_result(backend, capsys, monkeypatch):
    arguments = ["demo", "--device", backend, "--tiles", "6", "--size", "37"]
    assert cli.main(arguments) == 0
    assert "matches NumPy" in capsys.readouterr().out
    monkeypatch.setattr(demo, "reference", lambda tile: (tile, np.zeros(256)))
    assert cli.main(arguments) == 1
    assert "6 tiles differ" in capsys.readouterr().out


def test_devices_has_a_line_for_each_backend(backend, capsys):
    assert cli.main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0].partition(":")[0] for line in lines} == {"hsa", "cuda", "cpu"}
    assert any(line.startswith(f"{backend}:0") for line in lines)


def test_a_wrong_device_name_is_one_line(capsys):
    assert cli.main(["demo", "--device", "tpu"]) == 2
    assert capsys.readouterr().err.startswith("hsastream: no device is named 'tpu'")
