"""Binaries from many compilers, against what LLVM's own tools read in them."""

import hashlib
import json
import struct
from dataclasses import asdict

import pytest

import hsastream as hs
from hsastream.abi.elf import Elf
from hsastream.amdgpu import code_object, containers
from tests.toolchain import corpus

# Not in the binary, or (the metadata's own version) of no use to a launcher.
UNKNOWN = {"source", "triton", "metadata_version"}


def present(record):
    """As JSON has it, without the keys that the metadata lacks."""
    if isinstance(record, dict):
        return {key: present(value) for key, value in record.items() if value is not None}
    return [present(each) for each in record] if isinstance(record, list | tuple) else record


def kernel_record(binary, code, name, expected):
    record = asdict(code.kernels[name]) | {"descriptor": asdict(code.descriptors[name])}
    del record["descriptor"]["settings"]  # bytes that are compared between copies, and never read
    if not record["args"] and expected.get("args") is None:
        del record["args"]
    if symbol := code.symbols.get(f"{name}_kernel_environment"):
        values = struct.unpack_from("<3Bx6i", Elf(binary).at(*symbol))
        keys = expected["omp_kernel_environment"]
        record["omp_kernel_environment"] = dict(zip(keys, values, strict=True))
    return record


def check_code_object(binary, expected):
    code, (info,) = code_object.parse(binary), hs.inspect(binary)
    version, flags = code_object.identify(binary)
    assert (info.version, info.kernels) == (version, code.kernels)
    # Version 3 and assembly declare no target, and Triton spells the triple differently.
    if declared := expected["target"]:
        assert info.target == "amdgcn-amd-amdhsa--" + declared[declared.index("gfx") :]
    kernels = expected["kernels"]
    found = {
        "format": "elf",
        "target": declared,
        "code_object_version": version,
        "elf_abi_version": version - 2,
        "e_flags": flags,
        "printf": [text.decode() for text in code.printf_formats] or None,
        "variables": code.variables,
        "kernels": {
            name: kernel_record(binary, code, name, kernels[name]) for name in code.kernels
        },
    }
    assert present(found) == present({k: v for k, v in expected.items() if k not in UNKNOWN})
    return info


def check_bundle(bundle, expected):
    if compression := bundle.compression:
        keys = ("header_version", "method", "header_size", "uncompressed_size")
        assert compression == tuple(expected[key] for key in keys)
    assert (compression is not None) == (expected.get("format") == "compressed_bundle")
    assert bundle.offset == expected.get("offset", 0)
    for entry, listed in zip(bundle.entries, expected["entries"], strict=True):
        assert (entry.id, entry.offset) == (listed["id"], listed["offset"])
        assert len(entry.data) == listed["size"]
        if listed["code_object"]:
            yield check_code_object(bytes(entry.data), listed["code_object"])


def check_file(binary, expected):
    assert len(binary) == expected.pop("size")
    assert hashlib.sha256(binary).hexdigest() == expected.pop("sha256")
    if expected.get("code_object_version") == 2:
        with pytest.raises(hs.LoadError, match=r"version 2.*-mcode-object-version"):
            hs.inspect(binary)
        return
    if expected["format"] == "elf":
        check_code_object(binary, expected)
        return
    if expected["format"] == "host_elf":
        (section,) = Elf(binary).named(expected["section"])
        assert section == binary[expected["section_offset"] :][: expected["section_size"]]
    pairs = zip(containers.read_bundles(binary), expected.get("bundles", [expected]), strict=True)
    assert hs.inspect(binary) == [info for pair in pairs for info in check_bundle(*pair)]


def test_every_file_agrees():
    files = json.loads(corpus("expected.json"))
    assert files
    for name, expected in files.items():
        try:
            check_file(corpus(name), expected)
        except Exception as error:
            error.add_note(f"in {name}")
            raise
