"""The code object parser and the hidden arguments, on kernels that hiprtc builds."""

import dataclasses
import random
import struct
from contextlib import suppress

import pytest

from hsastream.abi.elf import Elf
from hsastream.abi.packet import PACKET_BYTES, Geometry, dispatch_template
from hsastream.amdgpu import code_object, hidden
from hsastream.amdgpu.code_object import Target
from hsastream.errors import LoadError
from tests.amdgpu.binaries import assembled
from tests.backends.hsa.conftest import kernels, rocm  # noqa: F401

GEOMETRY = Geometry((10, 6, 1), (4, 3, 1), 2, shared=96, offset=(7, 0, 0))


@pytest.fixture
def binaries(kernels):  # noqa: F811
    return {version: (kernels / f"v{version}.co").read_bytes() for version in (4, 5)}


def patched(code: bytes, offset: int, value: int) -> bytes:
    return code[:offset] + bytes([value]) + code[offset + 1 :]


@pytest.mark.parametrize("version", [4, 5])
def test_kernels_are_described(binaries, version):
    code = code_object.parse(binaries[version])
    assert (code.version, code.target, code.marked_as_hip) == (version, Target("gfx942"), True)
    append = code.kernels["append"]
    explicit = [(arg.offset, arg.size, arg.value_kind) for arg in append.args if not arg.hidden]
    assert explicit == [(0, 8, "global_buffer"), (8, 4, "by_value")]
    assert (append.symbol, append.wavefront_size) == ("append.kd", 64)
    assert code.descriptors["append"].kernarg_size == append.kernarg_segment_size
    greet = code.kernels["greet"]
    assert hidden.slot(greet, "hidden_hostcall_buffer") == {4: 32, 5: 88}[version]
    assert hidden.slot(append, "hidden_hostcall_buffer") is None
    assert [k for k in code.kernels.values() if not hidden.known_silent(code, k)] == [greet]
    assert not hidden.allows_partial_groups(code, append)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (0, 0, "an ELF file"),
        (8, 0, "version 2.*-mcode-object-version=5"),
        (16, 1, "ld.lld -shared"),
        (18, 62, "is for EM_X86_64"),
    ],
)
def test_other_files_are_refused(binaries, offset, value, message):
    with pytest.raises(LoadError, match=message):
        code_object.parse(patched(binaries[5], offset, value))


def test_metadata_may_have_integer_keys():
    plain = code_object.parse(assembled()).kernels
    for more in ({"metadata": "tuning: {Multiple: {3: 32}}"}, {"kernel_metadata": ".x: {3: 32},"}):
        assert code_object.parse(assembled(**more)).kernels == plain


def test_a_large_note_is_unpacked_a_kernel_at_a_time(monkeypatch):
    """The unpacker keeps the GIL, so its longest call is the event loop's longest stall."""
    sizes, unpack = [], code_object.msgpack.unpackb

    def measured(data, **options):
        sizes.append(len(data))
        return unpack(data, **options)

    monkeypatch.setattr(code_object.msgpack, "unpackb", measured)
    kernels = code_object.parse(assembled(200)).kernels  # noqa: F811
    assert len(kernels) == 200 and max(sizes) < 500
    assert kernels["k0"].args[0] is kernels["k199"].args[0]


def test_an_assemblers_labels_are_passed_over():
    symbols = code_object.parse(assembled(body="again:\n.set limit, 3")).symbols
    assert {"k0", "k0.kd"} <= set(symbols) and not {"again", "limit"} & set(symbols)


def test_any_truncation_is_refused(binaries):
    code = binaries[5]
    header = Elf(code).header  # the table of sections ends it, and a report may follow
    end = header["e_shoff"] + header["e_shnum"] * header["e_shentsize"]
    for size in (*range(0, end, 499), end - 1):
        with pytest.raises(LoadError):
            code_object.parse(code[:size])


def test_damage_gives_only_load_errors(binaries):
    rng, code, survived = random.Random(4), binaries[5], 0
    for _ in range(100):
        with suppress(LoadError):
            code_object.parse(patched(code, rng.randrange(4096), rng.randrange(256)))
            survived += 1
    assert 0 < survived < 100


@pytest.mark.parametrize(
    ("code", "fits"),
    [("gfx90a", True), ("gfx90a:xnack-", True), ("gfx90a:xnack+", False), ("gfx908", False)],
)
def test_targets(code, fits):
    device = Target.parse("amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-")
    assert str(device) == "gfx90a:sramecc+:xnack-"
    assert Target.parse(code).runs_on(device) is fits


def test_features_come_from_the_elf_flags(binaries):
    assert str(code_object.parse(patched(binaries[5], 49, 0b1011)).target) == (
        "gfx942:sramecc-:xnack+"
    )


def kernargs(kernel):
    block, fields = hidden.kernarg_block(kernel), hidden.geometry_fields(kernel)
    return dispatch_template(1, block, hidden=fields).with_geometry(GEOMETRY)[PACKET_BYTES:]


def test_version_5_block(binaries):
    kernel = code_object.parse(binaries[5]).kernels["sizes"]
    block = kernargs(kernel)
    assert len(block) == 8 + 256 and not any(block[:8])
    assert struct.unpack_from("<3I6H", block, 8) == (2, 2, 1, 4, 3, 1, 2, 0, 0)
    assert struct.unpack_from("<3QH", block, 8 + 40) == (7, 0, 0, 2)


def test_version_4_block(binaries):
    kernel = code_object.parse(binaries[4]).kernels["greet"]
    assert kernargs(kernel) == struct.pack("<8xQ48x", 7)


def test_arguments_past_the_segment_are_skipped(binaries):
    kernel = code_object.parse(binaries[5]).kernels["which_queue"]
    assert hidden.queue_patches(kernel) == 8 + 200 + 1
    short = dataclasses.replace(kernel, kernarg_segment_size=8 + 14)
    assert kernargs(short) == struct.pack("<8x3IH", 2, 2, 1, 4)
    assert hidden.queue_patches(short) == 0


@pytest.mark.parametrize(
    ("hip", "dynamic", "fixed", "expected"),
    [
        (True, False, 32, 32),
        (True, True, 32, 1024),
        (False, True, 32, 16384),
        (True, True, 2048, 2048),
    ],
)
def test_stack_size(binaries, hip, dynamic, fixed, expected):
    code = code_object.parse(binaries[5])
    code = code if hip else dataclasses.replace(code, symbols=frozenset())
    kernel = dataclasses.replace(
        code.kernels["append"], uses_dynamic_stack=dynamic, private_segment_fixed_size=fixed
    )
    assert hidden.stack_size(code, kernel) == expected


def test_partial_groups_need_a_compiler_that_would_have_forbidden_them(binaries):
    code = code_object.parse(binaries[5])
    kernel = dataclasses.replace(code.kernels["append"], uniform_work_group_size=None)
    assert hidden.allows_partial_groups(code, kernel)
    assert not hidden.allows_partial_groups(dataclasses.replace(code, symbols=frozenset()), kernel)
