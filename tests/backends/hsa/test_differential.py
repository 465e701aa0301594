"""The same launches through the real HIP runtime and through hsastream reach the GPU alike."""

import copy
import json
import statistics
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from hsastream.abi.info import KernelInfo
from hsastream.amdgpu import code_object
from tests import toolchain, vgpu
from tests.backends.hsa import launches, workloads
from tests.vgpu.control import Counts

SEED = 20
HIP_STACK_CAP = 16 << 10
VERSIONS = (4, 5)
PACKET_FIELDS = {  # by offset and format
    "dimensions": (2, "<H"),
    "workgroup_size": (4, "<3H"),
    "grid_size": (12, "<3I"),
    "private_segment_size": (24, "<I"),
    "group_segment_size": (28, "<I"),
}
KERNEL_OBJECT, KERNARG_ADDRESS = 32, 40
ADDRESSES = {"global_buffer", "hidden_queue_ptr", "hidden_heap_v1", "hidden_multigrid_sync_arg"}
ADDRESSES |= {f"hidden_{name}" for name in ("printf_buffer", "hostcall_buffer")}
ADDRESSES |= {f"hidden_{name}" for name in ("default_queue", "completion_action")}


@dataclass
class Pair:
    label: str
    info: KernelInfo
    hip: dict
    ours: dict


def packet_field(record, offset, layout):
    return struct.unpack_from(layout, bytes.fromhex(record["packet"]), offset)


def describe(info, record):
    """All that must be equal, by name."""
    facts = {name: packet_field(record, *place) for name, place in PACKET_FIELDS.items()}
    (address,) = packet_field(record, KERNARG_ADDRESS, "<Q")
    facts["kernarg_aligned"] = address % info.kernarg_segment_align == 0
    kernarg = bytes.fromhex(record["kernarg"])
    facts["kernarg_on_device"] = record["kernarg_on_device"]
    assert len(kernarg) == info.kernarg_segment_size
    for arg in info.args:
        value = kernarg[arg.offset : arg.offset + arg.size]
        if arg.value_kind in ADDRESSES:
            mapped = arg.offset in record["mapped"]
            value = "mapped" if mapped else "unmapped" if any(value) else "null"
        if arg.value_kind != "hidden_none":  # padding, which HIP does not clear
            facts[f"{arg.value_kind} at {arg.offset}"] = value
    return facts


def differences(pair):
    hip, ours = describe(pair.info, pair.hip), describe(pair.info, pair.ours)
    return {name: (hip[name], ours[name]) for name in hip if hip[name] != ours[name]}


def record(launcher, arch, path):
    """The program's output, and its dispatches less those that a runtime makes for itself."""
    log = path.with_suffix(f".{launcher}")
    command = [sys.executable, "-m", "tests.backends.hsa.launches", launcher, str(SEED), path]
    options = {"cwd": toolchain.ROOT, "capture_output": True, "text": True, "timeout": 60}
    result = subprocess.run(command, env=vgpu.environment(arch=arch, record=log), **options)
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in log.read_text().splitlines()]
    kernels = [packet_field(record, KERNEL_OBJECT, "<Q") for record in records]
    busiest = statistics.mode(record["queue"] for record in records)
    there = [k for r, k in zip(records, kernels, strict=True) if r["queue"] == busiest]
    last_round = set(there[-len(launches.PARAMETERS) :])
    return result.stdout, [r for r, k in zip(records, kernels, strict=True) if k in last_round]


@pytest.fixture(
    scope="module",
    params=[(arch, version) for arch in vgpu.ARCHS for version in VERSIONS],
    ids="{0[0]}-v{0[1]}".format,
)
def pairs(request, rocm, tmp_path_factory):
    arch, version = request.param
    source = Path(__file__).with_name("differential.hip").read_text()
    path = tmp_path_factory.mktemp("differential") / "kernels.co"
    path.write_bytes(toolchain.hiprtc(source, f"-mcode-object-version={version}", arch=arch))
    code = code_object.parse(path.read_bytes())
    assert code.version == version
    (hip_text, hip), (our_text, ours) = (record(name, arch, path) for name in ("hip", "hsastream"))
    assert our_text == hip_text and our_text.count("\n") == launches.ROUNDS
    return [
        Pair(f"{index}: {launch.kernel}", code.kernels[launch.kernel], *records)
        for index, (launch, *records) in enumerate(zip(launches.plan(SEED), hip, ours, strict=True))
    ]


def test_packets_and_arguments_equal_those_of_hip(pairs):
    found = []
    for pair in pairs:
        unequal = differences(pair)
        # Version 4 adds a guess of 16 KiB to a recursive kernel's frame. HIP then gives less than
        # the kernel declares, and we give all of it.
        declared = pair.info.private_segment_fixed_size
        if unequal.get("private_segment_size") == ((HIP_STACK_CAP,), (declared,)):
            assert declared > HIP_STACK_CAP and pair.info.name == "dynamic_stack"
            del unequal["private_segment_size"]
        if unequal:
            found.append(f"{pair.label} {unequal}")
    assert not found, "(HIP's, ours) differ in\n" + "\n".join(found)


def test_the_kernels_use_what_they_are_named_for(pairs):
    info = {pair.info.name: pair.info for pair in pairs}
    assert not [arg for arg in info["nothing"].args if not arg.hidden]
    assert info["over_aligned"].kernarg_segment_align == 64
    assert info["static_lds"].group_segment_fixed_size >= 1001
    assert info["scratch"].private_segment_fixed_size >= 4 * 37
    assert info["dynamic_stack"].uses_dynamic_stack is not False  # version 4 does not say
    listed = {arg.value_kind for arg in info["queue_pointer"].args}
    assert "hidden_queue_ptr" in listed or "hidden_grid_dims" not in listed  # both came with V5
    assert "hidden_hostcall_buffer" in {arg.value_kind for arg in info["prints"].args}


def tampered(pair, part, offset):
    """HIP's own record in place of ours, but for one bit."""
    data = bytearray.fromhex(pair.hip[part])
    data[offset] ^= 1
    return Pair(pair.label, pair.info, pair.hip, pair.hip | {part: data.hex()})


def test_the_comparison_sees_one_wrong_bit_anywhere(pairs):
    for pair in pairs[: len(launches.PARAMETERS)]:
        for name, (start, layout) in PACKET_FIELDS.items():
            for offset in range(start, start + struct.calcsize(layout)):
                assert list(differences(tampered(pair, "packet", offset))) == [name]
        for arg in pair.info.args:
            if arg.value_kind not in ADDRESSES | {"hidden_none"}:
                for offset in range(arg.offset, arg.offset + arg.size):
                    found = differences(tampered(pair, "kernarg", offset))
                    assert list(found) == [f"{arg.value_kind} at {arg.offset}"]


def test_the_comparison_sees_bad_addresses(pairs):
    pair = copy.copy(next(pair for pair in pairs if pair.info.name == "over_aligned"))
    name = "global_buffer at 128"
    assert list(differences(tampered(pair, "packet", KERNARG_ADDRESS))) == ["kernarg_aligned"]
    pair.ours = pair.hip | {"mapped": []}
    assert differences(pair)[name] == ("mapped", "unmapped")
    pair.ours["kernarg"] = "00" * pair.info.kernarg_segment_size
    assert differences(pair)[name] == ("mapped", "null")


@pytest.fixture(scope="module", params=vgpu.ARCHS)
def counts(request, rocm, tmp_path_factory):
    """By launcher, then by workload."""
    path = tmp_path_factory.mktemp("workloads") / "step.co"
    path.write_bytes(toolchain.hiprtc(workloads.SOURCE, arch=request.param))

    def count(launcher, **variables):
        command = [sys.executable, "-m", "tests.backends.hsa.workloads", launcher, path]
        options = {"cwd": toolchain.ROOT, "capture_output": True, "text": True, "timeout": 60}
        env = vgpu.environment(arch=request.param) | variables
        result = subprocess.run(command, env=env, **options)
        assert result.returncode == 0, result.stderr
        return {name: Counts(*found) for name, found in json.loads(result.stdout).items()}

    heavy = count("hsastream", AMD_OPT_FLUSH="0")
    return {"hip": count("hip"), "ours": count("hsastream"), "heavy": heavy}


def excess(ours, hip):
    return {name for name, a, b in zip(Counts._fields, ours, hip, strict=True) if a > b}


@pytest.mark.parametrize("workload", workloads.NAMES)
def test_no_more_system_fences_or_interrupts_than_hip(counts, workload):
    hip, ours = counts["hip"][workload], counts["ours"][workload]
    print(f"{workload}: HIP {hip}, hsastream {ours}")
    assert not excess(ours, hip)


@pytest.mark.parametrize("workload", workloads.NAMES)
def test_the_counts_show_a_fence_on_every_kernel(counts, workload):
    heavy = counts["heavy"][workload]
    assert min(heavy.system_acquires, heavy.system_releases) >= workloads.STEPS * workloads.KERNELS
    assert excess(heavy, counts["hip"][workload]) == {"system_acquires", "system_releases"}
