"""Code that would be misread is refused, and its near neighbours are not."""

import functools

import pytest

from hsastream.amdgpu import code_object, unsupported
from hsastream.errors import LoadError
from tests import toolchain

KERNEL = '#define KERNEL extern "C" [[gnu::visibility("protected"), clang::amdgpu_kernel]] void\n'

# What marks the newer hostcall client: it claims a packet by a bit, and rings by the clock.
RINGER = """
STORAGE unsigned long last_ring asm(NAME);
KERNEL ring() {
    auto *claims = ((unsigned ***)__builtin_amdgcn_implicitarg_ptr())[10][2];
    while (__scoped_atomic_fetch_or(claims, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE) & 1) {}
    auto now = __builtin_readsteadycounter();
    *claims = __scoped_atomic_exchange_n(&last_ring, now, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
"""
REGION = """
extern "C" [[gnu::visibility("protected")]] const char region_kernel_environment[48] = {0, 0, 2};
KERNEL region(PARAMETERS) {}
"""
HIP = r"""
extern "C" __global__ void all(int **p) {
    static int calls;
    assert(p);
    printf("%d %lld\n", calls++, wall_clock64());
    free(p[0]), p[0] = (int *)malloc(8);
}
"""


def check(binary: bytes) -> None:
    unsupported.check(binary, code_object.parse(binary))


def ringer(name: str, *options: str, storage: str = "static", arch: str = "gfx90a") -> bytes:
    defines = f'-DNAME="{name}"', f"-DSTORAGE={storage}"
    return toolchain.freestanding(KERNEL + RINGER, *defines, *options, arch=arch, release=22)


@functools.cache
def region(parameters: str, compiler: bytes = b"clang version 22.", extra: str = "") -> bytes:
    source = KERNEL + extra + REGION.replace("PARAMETERS", parameters)
    binary = toolchain.freestanding(source, release=22)
    assert binary.count(b"clang version 22.") == 1
    return binary.replace(b"clang version 22.", compiler.ljust(17))


def with_unknown_argument() -> bytes:
    return ringer("other").replace(b"hidden_grid_dims", b"hidden_next_year")


def test_an_unknown_hidden_argument_is_named():
    with pytest.raises(LoadError, match="ring takes hidden_next_year,"):
        check(with_unknown_argument())


@pytest.mark.parametrize("name", ["last_signal_time", "last_signal_time.12"])
def test_the_newer_hostcall_layout_is_refused(name):
    with pytest.raises(LoadError, match=r"uses ROCm's newer hostcall .* USE_NEW_HOSTCALL_IMPL"):
        check(ringer(name))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("strip", ["-Wl,--strip-all", "-Wl,--discard-all"])
def test_stripping_does_not_hide_the_newer_hostcall_layout(arch, strip):
    with pytest.raises(LoadError, match="seems to use ROCm's newer hostcall"):
        check(ringer("last_signal_time", strip, arch=arch))


def test_a_programs_own_variables_are_not_taken_for_it():
    check(ringer("other"))
    check(ringer("last_signal_time", storage='[[gnu::visibility("protected")]]'))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_the_older_hostcall_layout_passes_even_when_stripped(arch):
    binary = toolchain.hiprtc(HIP, arch=arch)
    check(binary)
    check(toolchain.stripped(binary))


@pytest.mark.parametrize(
    ("parameters", "compiler", "message"),
    [
        ("void *, int *", b"clang version 23.", "OpenMP regions from LLVM 23"),
        ("void *, long", b"flang version 24.", "OpenMP regions from LLVM 24"),
        ("long, void *", b"clang version 22.", "region to take its launch environment first"),
        ("", b"clang version 22.", "region to take its launch environment first"),
        ("void *, int *", b"", "first or last"),
    ],
)
def test_a_launch_environment_that_may_have_moved_is_refused(parameters, compiler, message):
    with pytest.raises(LoadError, match=message):
        check(region(parameters, compiler))


def test_a_leading_launch_environment_is_recognised():
    pool = 'extern "C" { [[gnu::visibility("protected")]] long __omp_rtl_device_memory_pool[2]; }'
    check(region("void *, int *"))
    check(region("void *, long", b""))
    check(region("void *, int *", b"", pool))
