"""The programs in `examples/`."""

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


def test_the_sweep_example(backend, capsys):
    assert cli.main(["bench", f"--device={backend}", str(ROOT / "examples/sweep_saxpy.py")]) == 0
    assert "GB/s" in capsys.readouterr().out


def test_every_example_is_run():
    elsewhere = {"sweep_saxpy.py", "mpi_tiles.py"}  # above, and in tests/integration
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*EXPECTED, *elsewhere}
