"""`load` refuses what it would misread, and the device goes on working."""

import pytest

import hsastream as hs
from tests.amdgpu.test_unsupported import region, ringer, with_unknown_argument
from tests.backends.hsa.running import with_binaries


@with_binaries(
    argument=with_unknown_argument,
    hostcall=lambda: ringer("last_signal_time"),
    openmp=lambda: region("void *, int *", b"clang version 23."),
    sound=lambda: ringer("other"),
)
async def test_load_names_the_cause(argument, hostcall, openmp, sound):
    causes = {argument: "hidden_next_year", hostcall: "USE_NEW_HOSTCALL_IMPL", openmp: "LLVM 23"}
    async with hs.open_device("hsa") as device:
        for binary, cause in causes.items():
            with pytest.raises(hs.LoadError, match=cause):
                await device.load(binary)
        assert list(await device.load(sound)) == ["ring"]
