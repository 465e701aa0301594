"""What the user is told of code that the driver refuses."""

import struct

import pytest

import hsastream as hs

PTX = b""".version 7.8
.target sm_70
.address_size 64
.visible .global .u32 total;
.visible .entry unknown_to_the_fake() { ret; }
"""


def fatbin_of(ptx):
    entry = struct.pack("<H2xIQI8xI8xQ8xQ", 1, 64, len(ptx), 0, 70, 0, 0) + ptx
    return struct.pack("<4s2xHQ", b"\x50\xed\x55\xba", 16, len(entry)) + entry


@pytest.mark.parametrize("code", [PTX, fatbin_of(PTX)], ids=["ptx", "fatbin"])
async def test_ptx_that_the_driver_refuses_is_not_called_damaged(device, code):
    with pytest.raises(hs.LoadError, match=r"(?s)driver refused.*unknown_to_the_fake.*-arch=sm_90"):
        await device.load(code)
