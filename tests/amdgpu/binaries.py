"""Builds code objects, bundles and host files from source."""

import functools
import hashlib
import re
import shutil
import struct
import zlib

import zstandard

from tests import toolchain

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
ADD = 'extern "C" __attribute__((global)) void {name}(int *v) {{ *v += {amount}; }}\n'
# What the host's launch stubs refer to.
_HOST = """
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
"""
_KERNEL = """
.text
.globl {name}
.p2align 8
.type {name},@function
{name}:
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {name}
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_next_free_vgpr 8
.amdhsa_next_free_sgpr 16
{accumulators}
.end_amdhsa_kernel
"""
_ENTRY = """  - {{{more} .name: {name}, .symbol: {name}.kd, .language: OpenCL C,
     .kernarg_segment_size: 8, .kernarg_segment_align: 8, .group_segment_fixed_size: 0,
     .private_segment_fixed_size: 0, .wavefront_size: {lanes}, .sgpr_count: 16, .vgpr_count: 8,
     .max_flat_workgroup_size: 64,
     .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}}]}}
"""


def _hip(*options):
    return toolchain._clang("-x", "hip", "-nogpuinc", *options, libraries=False)


def _flags(targets, compress):
    if not shutil.which("clang-offload-bundler-19"):
        toolchain.missing("clang-tools-19")
    return [f"--offload-arch={target}" for target in targets] + ["--offload-compress"] * compress


def adder(name="add", amount=1):
    return ADD.format(name=name, amount=amount)


@functools.cache
def code(target="gfx90a", version=5, source=None):
    options = ["--cuda-device-only", "--no-gpu-bundle-output", f"--offload-arch={target}"]
    command = _hip(*options, f"-mcode-object-version={version}", "in.hip", "-o", "out")
    return toolchain._build("in.hip", source or adder(), command)


@functools.cache
def clang_bundle(*targets, compress=False):
    command = _hip("--cuda-device-only", *_flags(targets, compress), "in.hip", "-o", "out")
    return toolchain._build("in.hip", adder(), command)


@functools.cache
def host_file(*targets, compress=False, executable=False):
    """Two translation units: `first` adds 1 and `second` adds 10."""
    options = [*_flags(targets, compress), "-fPIC", "-fhip-new-launch-api", "-c", "in.hip"]
    units = [
        _hip(*options, f"-DNAME={name}", f"-DAMOUNT={amount}", "-o", f"{name}.o")
        for name, amount in (("first", 1), ("second", 10))
    ]
    kind = ["--unresolved-symbols=ignore-all", "-e", "0"] if executable else ["-shared"]
    link = ["ld.lld-19", *kind, "first.o", "second.o", "-o", "out"]
    return toolchain._build("in.hip", _HOST + adder("NAME", "AMOUNT"), *units, link)


def assembled(count=1, body="", metadata="", target="gfx90a", kernel_metadata=""):
    """Kernels `k0`, `k1`, ... that take one pointer, with more YAML for the note or each kernel."""
    accumulators = ".amdhsa_accum_offset 8" if re.match("gfx9(0a|[45])", target) else ""
    lanes = 32 if target.startswith("gfx1") else 64
    names = [f"k{i}" for i in range(count)]
    text = "".join(_KERNEL.format(name=k, body=body, accumulators=accumulators) for k in names)
    entries = "".join(_ENTRY.format(name=k, more=kernel_metadata, lanes=lanes) for k in names)
    note = f"---\n{metadata}\namdhsa.version: [1, 2]\namdhsa.kernels:\n{entries}...\n"
    options = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "in.s", "-o", "out"]
    source = f"{text}.amdgpu_metadata\n{note}.end_amdgpu_metadata\n"
    return toolchain._build("in.s", source, toolchain._clang(*options, libraries=False))


def patched(data, offset, layout, *values):
    changed = bytearray(data)
    struct.pack_into(layout, changed, offset, *values)
    return bytes(changed)


def header(entries):
    """Of a plain bundle, from (ID, offset, size)."""
    rows = [struct.pack("<3Q", at, size, len(name)) + name.encode() for name, at, size in entries]
    return MAGIC + struct.pack("<Q", len(rows)) + b"".join(rows)


def bundle(contents):
    """A plain bundle of {target ID: bytes}."""
    entries, at = [("host-x86_64-unknown-linux-gnu-", 4096, 0)], 4096
    for target, data in contents.items():
        entries.append((f"hipv4-amdgcn-amd-amdhsa--{target}", at, len(data)))
        at += len(data)
    return header(entries).ljust(4096, b"\0") + b"".join(contents.values())


def wrapped(stream, inflated, version, method, digest=bytes(8)):
    sizes = {
        1: struct.pack("<I", inflated % 2**32),
        2: struct.pack("<II", 24 + len(stream), inflated % 2**32),
        3: struct.pack("<QQ", 32 + len(stream), inflated),
    }[version]
    return b"CCOB" + struct.pack("<HH", version, method == "zstd") + sizes + digest + stream


def compressed(plain, version=2, method="zstd"):
    stream = {"zstd": zstandard, "zlib": zlib}[method].compress(plain)
    return wrapped(stream, len(plain), version, method, hashlib.md5(plain).digest()[:8])
