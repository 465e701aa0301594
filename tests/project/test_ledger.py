"""What CI's second run takes."""

import os
import re
import subprocess
import sys

from tests.kit import ROOT

TESTS = """
import os, pytest

def test_passes(): pass
def test_fails(): assert False
def test_skips(): pytest.skip("as a newcomer")

@pytest.fixture
def untidy():
    yield
    assert False

def test_fails_in_teardown(untidy): pass

@pytest.mark.surroundings
def test_may_differ(): pass

if "SECOND" in os.environ:
    def test_is_new(): pass
"""


def test_only_what_passed_and_cannot_differ_is_left_out(tmp_path):
    def run(*options, **variables):
        command = [sys.executable, "-m", "pytest", "-p", "tests.ledger", *options]
        env = os.environ | variables | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    (tmp_path / "test_it.py").write_text(TESTS)
    run("--write-passed=passed", "-n1")
    taken = re.findall(r"::test_(\w+)", run("--omit-passed=passed", "--co", "-q", SECOND="1"))
    assert taken == ["fails", "skips", "fails_in_teardown", "may_differ", "is_new"]
