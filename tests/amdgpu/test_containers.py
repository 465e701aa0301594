"""Bundles, host files, the choice by target ID, and the limits."""

import functools
import random
import re
import struct
import sys
import tracemalloc
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import zstandard

import hsastream as hs
from hsastream.amdgpu import bundles, code_object
from hsastream.amdgpu.containers import select
from hsastream.amdgpu.target import PROCESSORS, Target
from tests import toolchain
from tests.amdgpu.binaries import (
    adder,
    bundle,
    clang_bundle,
    code,
    compressed,
    header,
    host_file,
    patched,
    wrapped,
)

DEVICE = [Target.parse("gfx90a:sramecc+:xnack-")]
FLAGS = 48
FORMATS = [(version, method) for version in (1, 2, 3) for method in ("zlib", "zstd")]


def chosen(binary, *devices):
    found = select(binary, [Target.parse(device) for device in devices] or DEVICE)
    return [str(code_object.parse(each).target) for each in found]


def with_flags(flags, version=6):
    return patched(patched(code(), FLAGS, "<I", flags), 8, "B", version - 2)


@contextmanager
def allocating_under(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("version", [4, 5, 6])
def test_a_plain_code_object_is_its_own_choice(version):
    assert select(code(version=version), DEVICE) == [code(version=version)]
    assert hs.inspect(code(version=version))[0].version == version


@pytest.mark.parametrize(
    ("flags", "target"),
    [(0x32F, "gfx906:sramecc+:xnack+"), (0x2F, "gfx906:sramecc-:xnack-"), (0x36, "gfx1030")],
)
def test_version_3_features_are_on_or_off(flags, target):
    assert chosen(with_flags(flags, version=3), target) == [target]


@pytest.mark.parametrize("version", [2, 7, 200])
def test_other_versions_are_refused_with_the_flag(version):
    old = with_flags(0x53F, version)
    for binary in (old, bundle({"gfx90a": old})):
        with pytest.raises(hs.LoadError, match=rf"version {version}\..*-mcode-object-version=5"):
            select(binary, DEVICE)


@pytest.mark.parametrize("compress", [False, True])
def test_clangs_bundles(compress):
    binary = clang_bundle("gfx90a:xnack+", "gfx90a:xnack-", "gfx1100", compress=compress)
    assert binary.startswith(b"CCOB") == compress
    for target in ("gfx90a:xnack+", "gfx90a:xnack-", "gfx1100"):
        assert chosen(binary, target) == [target]
    with pytest.raises(hs.LoadError, match=r"gfx1100, gfx90a:xnack\+, .*--offload-arch=gfx942"):
        chosen(binary, "gfx942")


@pytest.mark.parametrize("executable", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_a_host_file_gives_each_translation_unit(compress, executable):
    binary = host_file("gfx90a", "gfx942", compress=compress, executable=executable)
    found = [code_object.parse(each) for each in select(binary, DEVICE)]
    assert [(str(each.target), *each.kernels) for each in found] == [
        ("gfx90a", "first"),
        ("gfx90a", "second"),
    ]
    assert len(hs.inspect(binary)) == 4


def test_a_host_file_without_device_code():
    with pytest.raises(hs.LoadError, match=r"no \.hip_fatbin section"):
        hs.inspect(sys.executable)


@pytest.mark.parametrize(("version", "method"), FORMATS)
def test_compressed_bundles_in_a_row(version, method):
    one = compressed(bundle({"gfx90a": code()}), version, method)
    assert select(one + one + bytes(77) + one, DEVICE) == [code()] * 3


def test_the_most_specific_match_wins_in_any_order():
    ranked = {
        "gfx942:sramecc+:xnack-": 0xE4C,
        "gfx942:xnack-": 0x64C,
        "gfx942": 0x54C,
        "gfx9-4-generic:xnack-": 0x100065F,
        "gfx9-4-generic": 0x100055F,
    }
    unfit = {"gfx942:sramecc-:xnack-": 0xA4C, "gfx942:xnack+": 0x74C, "gfx9-generic": 0x1000151}
    for best in list(ranked):
        entries = [(name, with_flags(flags)) for name, flags in (ranked | unfit).items()]
        for order in (entries, entries[::-1]):
            assert chosen(bundle(dict(order)), "gfx942:sramecc+:xnack-") == [best]
        del ranked[best]


def test_generic_code_needs_its_family_and_a_version():
    generic = code("gfx11-generic", 6)
    assert chosen(generic, "gfx1151") == chosen(generic, "gfx1199", "gfx11-generic")
    with pytest.raises(hs.LoadError, match=r"gfx11-generic, but the device is gfx1200"):
        chosen(generic, "gfx1200", "gfx12-generic")
    with pytest.raises(hs.LoadError, match="generic version 0"):
        chosen(patched(generic, FLAGS + 3, "B", 0), "gfx1100")
    with pytest.raises(hs.LoadError, match="gfx9-generic"):
        chosen(with_flags(0x1000151), "gfx90a")


def test_a_processor_newer_than_the_table_is_named_by_its_metadata():
    assert chosen(with_flags(0x5FE)) == ["gfx90a"]


def test_processor_numbers_are_llvms():
    source = Path("/usr/include/llvm-19/llvm/BinaryFormat/ELF.h")
    if not source.exists():
        toolchain.missing("llvm-19-dev")
    found = re.findall(r"MACH_AMDGCN_(GFX\w+) *= (0x\w+)", source.read_text())
    assert len(found) > 40
    for name, number in found:
        assert PROCESSORS[int(number, 16)] == name.lower().replace("_", "-")


def test_entries_for_other_targets_need_not_parse():
    others = {"gfx906": with_flags(0x2F, 2), "gfx1100": b"junk", "gfx908": code("gfx908")[:900]}
    binary = bundle({**others, "amdgcnspirv": b"\x03\x02#\x07", "gfx90a": code()})
    assert select(binary, DEVICE) == [code()]


@pytest.mark.parametrize(
    ("binary", "message"),
    [
        (b"", "these 0 bytes"),
        (bundle({}), "its entries are.*host-x86_64"),
        (bundle({"gfx90a": b"BC\xc0\xde"}), "bitcode.*-fno-gpu-rdc"),
        (patched(compressed(bundle({})), 4, "<H", 4), "version 4.*without --offload-compress"),
        (patched(compressed(bundle({})), 6, "<H", 2), "method 2"),
        (compressed(compressed(bundle({}))), "expected an offload bundle"),
        (header([("a-gfx90a", 200, 50), ("b-gfx90a", 249, 50)]) + bytes(300), "overlap"),
        (header([("a-gfx90a", 0, 50)]) + bytes(300), "overlap"),
        (patched(header([]), 24, "<Q", 1 << 60), "limit of .* entries"),
        (compressed(header([("", 0, 0)] * 50000)) * 3, "limit of .* entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(binary, message):
    with pytest.raises(hs.LoadError, match=message):
        select(binary, DEVICE)


@functools.cache
def zeros(method, mebibytes):
    encoder = (zlib if method == "zlib" else zstandard.ZstdCompressor()).compressobj()
    return b"".join(encoder.compress(bytes(1 << 20)) for _ in range(mebibytes)) + encoder.flush()


@pytest.mark.parametrize(("version", "method"), FORMATS)
@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (bundles.MAX_INFLATED_SIZE + 1, "limit of 1024 MiB"),
        (100, "inflates past the 100 bytes"),
        (90 << 20, "inflates past"),
        (bundles.MAX_INFLATED_SIZE, "its data ends"),
    ],
)
def test_bombs_are_refused_in_bounded_memory(version, method, declared, message):
    binary = wrapped(zeros(method, 96), declared, version, method)
    with allocating_under(64), pytest.raises(hs.LoadError, match=message):
        select(binary, DEVICE)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_limit_is_for_all_bundles_together(version):
    binary = wrapped(zeros("zstd", 96), 96 << 20, version, "zstd") * 11
    with allocating_under(64), pytest.raises(hs.LoadError, match="limit of 1024 MiB"):
        select(binary, DEVICE)


def test_sections_that_overlap_are_refused():
    binary = host_file("gfx90a", "gfx942")
    (table,) = struct.unpack_from("<Q", binary, 40)
    for index in (1, 2):
        binary = patched(binary, table + 64 * index + 24, "<QQ", 0, len(binary))
    with pytest.raises(hs.LoadError, match="sections overlap"):
        select(binary, DEVICE)


def test_work_is_linear_in_the_number_of_kernels():
    def calls(count):
        binary = code(source="".join(adder(f"k{number}") for number in range(count)))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert len(hs.inspect(binary)[0].kernels) == count
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 4.2 * calls(100)


def mutated(rng, binary):
    data = bytearray(binary)
    for _ in range(rng.randint(1, 3)):
        # Headers and tables lie at the ends.
        at = rng.choice((rng.randrange(128), -rng.randrange(1, 1024), rng.randrange(len(data))))
        at %= len(data)
        new = rng.choice((rng.randbytes(1), b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"\xdd"))
        data[at : at + len(new)] = new
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("kind", ["elf", "bundle", "inside", "host", *FORMATS], ids=str)
def test_mutations_give_only_load_errors(kind):
    rng, survived, wrap = random.Random(str(kind)), 0, bytes
    binary = bundle({"gfx90a": code()})
    if kind == "elf":
        binary = code()
    elif kind == "host":
        binary = host_file("gfx90a", "gfx942")
    elif kind == "inside":
        wrap = compressed
    elif kind != "bundle":
        binary = compressed(binary, *kind)
    with allocating_under(16):
        for _ in range(80):
            damaged = wrap(mutated(rng, binary))
            with suppress(hs.LoadError):
                select(damaged, DEVICE)
            with suppress(hs.LoadError):
                hs.inspect(damaged)
                survived += 1
    assert survived < 80
