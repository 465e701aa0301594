"""The programs in `examples/`."""

import os

import pytest

from hsastream import cli
from tests.kit import ROOT, run_script

EXPECTED = {
    "channel_worker.py": "[worker] 27 reaches 1 in 111 steps",
    "chunked_pipeline.py": "8 chunks match NumPy",
    "deadline_server.py": "request 1: too slow\nrequest 2: 55\n",
    "graph_replay.py": "200 steps in 4 launches, heat kept: True",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example(backend, name):
    script = f"import runpy; runpy.run_path('examples/{name}', run_name='__main__')"
    assert EXPECTED[name] in run_script(backend, script).stdout


def test_the_aiohttp_example(backend):
    if os.environ.get("CI") != "true":
        pytest.importorskip("aiohttp", reason="`make interop` installs aiohttp")
    script = "import runpy; runpy.run_path('examples/aiohttp_server.py', run_name='__main__')"
    assert run_script(backend, script).stdout.splitlines() == [
        "100: 200 5050",
        "1000000000000?deadline=0.2: 504 too slow",
        "10: 200 55",
        "ten: 400 not a number",
        "afterwards: 200 6",
    ]


def test_the_sweep_example(backend, capsys):
    assert cli.main(["bench", f"--device={backend}", str(ROOT / "examples/sweep_saxpy.py")]) == 0
    assert "GB/s" in capsys.readouterr().out


def test_every_example_is_run():
    elsewhere = {"aiohttp_server.py", "sweep_saxpy.py", "mpi_tiles.py"}  # the last in integration/
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*EXPECTED, *elsewhere}
