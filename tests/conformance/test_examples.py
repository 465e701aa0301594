"""The programs in `examples/`."""

import pytest

from tests.kit import ROOT, run_script

EXPECTED = {
    "channel_worker.py": "[worker] 27 reaches 1 in 111 steps",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example(backend, name):
    script = f"import runpy; runpy.run_path('examples/{name}', run_name='__main__')"
    assert EXPECTED[name] in run_script(backend, script).stdout


def test_every_example_is_run():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == set(EXPECTED)
