"""Our declarations of ROCr's interface, checked by a compiler against its headers."""

import re
import subprocess
from pathlib import Path

import pytest

from hsastream.abi import packet
from hsastream.backends.hsa.declarations import (
    FUNCTIONS,
    LINK_ATOMICS_WORD,
    LINK_INFO_WORDS,
    LINK_TYPE_WORD,
    Hsa,
    MemoryFault,
)
from tests.vgpu.launcher import SOURCES

NATIVE = Path(__file__).parents[3] / "hsastream" / "native"

# Our struct and theirs, then each field: ours, and theirs where the name differs.
LAYOUTS = {
    ("rocr_signal", "amd_signal_t"): "kind value event_mailbox_ptr event_id",
    ("rocr_queue", "hsa_queue_t"): "type features base_address doorbell_signal size",
    ("rocr_queue", "amd_queue_t"): """write_dispatch_id read_dispatch_id
        group_segment_aperture_base_hi private_segment_aperture_base_hi""",
    ("rocr_barrier", "hsa_barrier_and_packet_t"): "header dep_signal completion_signal",
    ("rocr_pointer_info", "hsa_amd_pointer_info_t"): "size type agent_owner=agentOwner",
    ("rocr_event", "hsa_amd_event_t"): """event_type agent=memory_fault.agent
        agent=hw_exception.agent virtual_address=memory_fault.virtual_address
        fault_reason_mask=memory_fault.fault_reason_mask""",
    ("hs_packet", "hsa_kernel_dispatch_packet_t"): """header setup group_size[0]=workgroup_size_x
        grid_size[0]=grid_size_x private_segment_size group_segment_size kernel_object
        kernarg=kernarg_address completion_signal""",
}
HEADERS = """
#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa_ext_amd.h>
#include <stdbool.h>
#include <stddef.h>
"""
# Two function types agree if each parameter, and the result, travels in a register of one width.
SIGNATURES = """
#include <type_traits>
#include "hsa/api.h"
template <class T> constexpr size_t width = sizeof(T);
template <> constexpr size_t width<void> = 0;
template <class R, class... A, class S, class... B>
constexpr bool agree(R (*)(A...), S (*)(B...)) {
    return width<R> == width<S> && ((width<A> == width<B> && !std::is_floating_point_v<B>) && ...);
}
template <class A, class B, class C, class D, class... E> D fourth(hsa_status_t(A, B, C, D, E...));
std::remove_pointer_t<decltype(fourth(hsa_queue_create))> queue_callback;
std::remove_pointer_t<hsa_amd_system_event_callback_t> event_callback;
"""


def errors(rocm: Path, language: str, source: str) -> str:
    includes = [f"-I{NATIVE}", f"-isystem{rocm}/include", f"-isystem{rocm}/include/hsa"]
    includes.append(f"-I{SOURCES / 'include'}")  # Linux's header needs the rig's drm/drm.h
    command = ["cc", "-x", language, "-fsyntax-only", *includes, "-"]
    if language == "c++":
        command.append("-std=c++17")
    result = subprocess.run(command, input=HEADERS + source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def failed_facts(rocm: Path, facts: list[str]) -> str:
    lines = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    ours = '#include "core/packet.h"\n#include "hsa/rocr.h"\n#include "hsa/kfd.h"\n'
    ours += "#include <linux/kfd_ioctl.h>\n"
    return errors(rocm, "c", ours + "\n".join(lines))


def test_constants(rocm):
    facts = [f"HSA_{name} == {value:d}" for name, value in Hsa.__members__.items()]
    facts += [f"(unsigned)HSA_AMD_MEMORY_FAULT_{flag.name} == {flag:d}" for flag in MemoryFault]
    in_c = re.findall(r"ROCR_(\w+) =", (NATIVE / "hsa" / "rocr.h").read_text())
    facts += [f"(int)ROCR_{name} == (int)HSA_{name}" for name in in_c]
    facts += [
        "(int)HS_PACKET_VENDOR == (int)HSA_PACKET_TYPE_VENDOR_SPECIFIC",
        "(int)HS_PACKET_INVALID == (int)HSA_PACKET_TYPE_INVALID",
        f"HS_HEADER(HS_PACKET_DISPATCH) == {packet._ORDERED | packet._KERNEL_DISPATCH}",
        f"HS_HEADER(HS_PACKET_BARRIER_AND) == {int.from_bytes(packet.EMPTY_PACKET, 'little')}",
        "(int)HS_PACKET_DISPATCH == (int)HSA_PACKET_TYPE_KERNEL_DISPATCH",
        "(int)HS_PACKET_BARRIER_AND == (int)HSA_PACKET_TYPE_BARRIER_AND",
        "HS_HEADER(0) == (1 << HSA_PACKET_HEADER_BARRIER"
        " | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE"
        " | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE)",
    ]
    assert in_c and not failed_facts(rocm, facts)


def test_layouts(rocm):
    atomics = 4 * LINK_ATOMICS_WORD
    facts = [
        f"sizeof(hsa_amd_memory_pool_link_info_t) == 4 * {LINK_INFO_WORDS}",
        f"offsetof(hsa_amd_memory_pool_link_info_t, link_type) == 4 * {LINK_TYPE_WORD}",
        f"offsetof(hsa_amd_memory_pool_link_info_t, atomic_support_32bit) == {atomics}",
        f"offsetof(hsa_amd_memory_pool_link_info_t, atomic_support_64bit) == {atomics + 1}",
        "sizeof(hs_packet) == sizeof(hsa_kernel_dispatch_packet_t)",
        "offsetof(hs_packet, flags) == offsetof(hsa_kernel_dispatch_packet_t, reserved2)",
        "sizeof(rocr_barrier) == sizeof(hsa_barrier_and_packet_t)",
        "sizeof(rocr_pointer_info) <= sizeof(hsa_amd_pointer_info_t)",
        "sizeof(hsa_amd_profiling_dispatch_time_t) == sizeof(uint64_t[2])",
        "sizeof(hsa_amd_profiling_async_copy_time_t) == sizeof(uint64_t[2])",
    ]
    for (ours, theirs), fields in LAYOUTS.items():
        for field in fields.split():
            mine, _, other = field.partition("=")
            other = other or mine
            facts.append(f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})")
            facts.append(f"sizeof((({ours} *)0)->{mine}) == sizeof((({theirs} *)0)->{other})")
    assert not failed_facts(rocm, facts)


def test_the_drivers_calls(rocm):
    facts = [
        f"KFD_{name} == AMDKFD_IOC_{name}" for name in ("CREATE_EVENT", "SET_EVENT", "WAIT_EVENTS")
    ]
    facts += [f"KFD_EVENT_{name} == KFD_IOC_EVENT_{name}" for name in ("MEMORY", "HW_EXCEPTION")]
    for ours, theirs, fields in (
        ("kfd_create", "kfd_ioctl_create_event_args", "event_type auto_reset event_id"),
        ("kfd_failure", "kfd_memory_exception_failure", "NotPresent ReadOnly NoExecute imprecise"),
        ("kfd_memory_fault", "kfd_hsa_memory_exception_data", "failure va gpu_id"),
        ("kfd_reset", "kfd_hsa_hw_exception_data", "gpu_id"),
        ("kfd_set", "kfd_ioctl_set_event_args", "event_id"),
        ("kfd_event", "kfd_event_data", "event_id"),
        ("kfd_wait", "kfd_ioctl_wait_events_args", "events_ptr num_events wait_for_all timeout"),
    ):
        facts.append(f"sizeof({ours}) == sizeof(struct {theirs})")
        facts += [
            f"offsetof({ours}, {f}) == offsetof(struct {theirs}, {f})" for f in fields.split()
        ]
    assert not failed_facts(rocm, facts)


def test_no_field_is_left_unchecked():
    structs = re.findall(r"struct {(.*?)} (\w+);", (NATIVE / "hsa" / "rocr.h").read_text(), re.S)
    assert structs
    for body, name in structs:
        lists = (fields.split() for (ours, _), fields in LAYOUTS.items() if ours == name)
        checked = {field.partition("=")[0] for fields in lists for field in fields}
        declared = set(re.findall(r"(\w+)(?:\[\d+\])?[,;]", body))
        assert {field for field in declared if not field.startswith("unused")} == checked


def test_functions(rocm):
    in_python = re.findall(r"int (hsa_\w+)\(", FUNCTIONS)
    in_c = re.findall(r"\(\*(hsa_\w+)\)", (NATIVE / "hsa" / "api.h").read_text())
    pairs = [(f"&ours::{name}", name) for name in in_python]
    pairs += [(f"decltype(hs_hsa_calls::{name}){{}}", name) for name in in_c]
    pairs += [
        ("&hs_hsa_on_queue_error", "queue_callback"),
        ("&hs_hsa_on_system_event", "event_callback"),
    ]
    checks = "".join(f"static_assert(agree({ours}, &::{name}));\n" for ours, name in pairs)
    assert in_python and in_c
    assert not errors(rocm, "c++", f"{SIGNATURES}namespace ours {{{FUNCTIONS}}}\n{checks}")


@pytest.mark.parametrize(
    "fact", ["HSA_AGENT_INFO_ISA == 18", "offsetof(rocr_queue, size) == offsetof(hsa_queue_t, id)"]
)
def test_a_mismatch_is_noticed(rocm, fact):
    assert fact in failed_facts(rocm, [fact])
