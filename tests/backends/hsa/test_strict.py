"""Each rule of the virtual GPU catches a planted fault, and passes the same code without it."""

import signal
import subprocess
import sys

import pytest

from tests import toolchain, vgpu
from tests.backends.hsa import producer
from tests.vgpu import plugin

FAULTS = {
    "doorbell_too_high": ("doorbell-value", "1 was rung, but the last packet is 0"),
    "doorbell_too_low": ("doorbell-value", "packet 1 is published, but its index was never rung"),
    "doorbell_falls": ("doorbell-value", "0 was rung after 1"),
    "doorbell_before_header": ("doorbell-value", "0 was rung before that packet was published"),
    "body_unfinished": ("header-before-body", "packet 0 is published, but its byte 40"),
    "body_patched_late": ("header-before-body", "packet 1 changed"),
    "kernarg_misaligned": ("kernarg-alignment", "packet 0"),
    "kernarg_changed_while_queued": ("kernarg-in-flight", "the arguments of packet 1"),
    "kernarg_changed_while_running": ("kernarg-in-flight", "the arguments of packet 0"),
    "barrier_bit_missing": ("barrier-bit", "packet 1"),
    "host_memory_unreleased": ("release-scope", "packet 0 signals the host"),
    "device_memory_unreleased": ("release-scope", "0x"),
    "copy_over_unreleased": ("release-scope", "0x"),
    "copy_unacquired": ("acquire-scope", "packet 0 reads what a copy wrote"),
    "copy_acquired_too_early": ("acquire-scope", "packet 1 reads what a copy wrote"),
    "host_memory_unacquired": ("acquire-scope", "packet 0 reads host memory"),
    "kernarg_rewritten_unacquired": ("acquire-scope", "packet 1 has new arguments"),
    "kernarg_never_flushed": ("kernarg-flush", "packet 0"),
    "kernarg_rewritten_unflushed": ("kernarg-flush", "packet 1"),
}

CARELESS_TESTS = """
import subprocess, sys
from tests.backends.hsa import producer

def test_here():
    producer.run({code!r}, "kernarg_misaligned", wrong=True)

def test_in_a_process_whose_end_is_ignored():
    command = "-m", "tests.backends.hsa.producer", {code!r}, "wrong", "barrier_bit_missing"
    subprocess.run([sys.executable, *command], capture_output=True)

def test_innocent():
    producer.run({code!r}, "kernarg_misaligned", wrong=False)
"""


@pytest.fixture(scope="module")
def code(rocm, tmp_path_factory):
    path = tmp_path_factory.mktemp("strict") / "producer.co"
    path.write_bytes(toolchain.hiprtc(producer.SOURCE))
    return str(path)


def python(*arguments, env):
    """What these processes break is not held against the test that starts them."""
    env.pop(plugin.VARIABLE, None)
    options = {"cwd": toolchain.ROOT, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run([sys.executable, *arguments], env=env, **options)


def produce(code, *arguments, **settings):
    return python(
        "-m", "tests.backends.hsa.producer", code, *arguments, env=vgpu.environment(**settings)
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(code, fault):
    rule, detail = FAULTS[fault]
    result = produce(code, "wrong", fault, hdp_flush=rule == "kernarg-flush")
    assert result.stderr.startswith(f"vgpu: rule {rule} is broken: {detail}")
    assert result.returncode == -signal.SIGABRT


def test_the_same_scenarios_pass_without_their_faults(code):
    result = produce(code, "right", *FAULTS, hdp_flush=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_retire_only_checks_nothing(code):
    program = (
        "import sys; from tests.backends.hsa.producer import *\n"
        "p = Producer(Path(sys.argv[1]).read_bytes())"
        "\nfor fault in kernarg_misaligned, doorbell_too_high: fault(p, True); p.wait()"
    )
    result = python("-c", program, code, env=vgpu.environment(retire_only=True))
    assert (result.returncode, result.stderr) == (0, "")


def test_hip_passes_the_flush_rule_when_it_uses_the_register(code):
    env = vgpu.environment(hdp_flush=True) | {"DEBUG_CLR_KERNARG_HDP_FLUSH_WA": "1"}
    result = python("-m", "tests.vgpu.selftest.driver", code, "mark", "mark", env=env)
    assert (result.stdout, result.stderr) == ("7\n7\n", "")


def test_a_broken_rule_fails_the_test_that_broke_it(code, tmp_path):
    tests = tmp_path / "test_careless.py"
    tests.write_text(CARELESS_TESTS.format(code=code))
    command = "-m", "pytest", "-p", "tests.vgpu.plugin", "--show-capture=no", str(tests)
    report = python(*command, env=vgpu.environment()).stdout
    assert "2 failed, 1 passed" in report
    assert "rule kernarg-alignment is broken" in report
    assert "rule barrier-bit is broken" in report
