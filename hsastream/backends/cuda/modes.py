"""Cooperative launches, clusters and tensor maps: what the driver is asked about them."""

import struct
from collections.abc import Iterator

from hsastream.abi.elf import Elf
from hsastream.abi.packet import Triple
from hsastream.abi.tiling import DESCRIPTOR_BYTES, ONLY_ON_NVIDIA, SWIZZLES, Tiling
from hsastream.backends.cuda.driver import Attribute, DriverError, Gpu, structs
from hsastream.errors import ArgumentError, GeometryError
from hsastream.native._cuda import lib

FIRST_WITH_CLUSTERS = 90
MOST_IN_CLUSTER = 16

_CLUSTER_DIMENSION = 4  # a launch's attribute
_L2_PROMOTION_128_BYTES = 2
_DESCRIPTOR_ALIGNMENT = 128
_INFO, _RECORD = ".nv.info.", struct.Struct("<BBH")  # a format, an attribute, and a value or size
_SIZED, _REQUIRED_BLOCK = 4, 0x10


def packet_bits(*, cooperative: bool, cluster: Triple | None) -> int:
    """A packet's `reserved`, as `native/cuda/dispatch.c` reads it."""
    sizes = sum(size - 1 << 4 * axis for axis, size in enumerate(cluster or (), 1))
    return int(lib.HS_CUDA_COOPERATIVE * cooperative | lib.HS_CUDA_CLUSTERS * bool(cluster) | sizes)


def resident_groups(
    gpu: Gpu, function: object, cluster: Triple | None, block: int, shared: int
) -> int:
    try:
        with gpu.current() as driver:
            if cluster is None:
                call = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
                each = driver.get("int", call, function, block, shared)
                return int(each * gpu.attribute(Attribute.MULTIPROCESSOR_COUNT))
            attribute = structs().new("CUlaunchAttribute *", (_CLUSTER_DIMENSION, 0, cluster))
            fields = (cluster, (block, 1, 1), shared, driver.ffi.NULL, attribute, 1)
            launch = structs().new("CUlaunchConfig *", fields)
            clusters = driver.get("int", "cuOccupancyMaxActiveClusters", function, launch)
            return int(clusters * cluster[0] * cluster[1] * cluster[2])
    except DriverError as error:
        what = f"clusters of {cluster}" if cluster else "this launch"
        raise GeometryError(f"the driver refuses {what}: {error}") from None


def encode(gpu: Gpu, tiling: Tiling, address: int) -> bytes:
    """The driver takes the axes in reverse, and the outer strides in bytes."""
    if gpu.capability < FIRST_WITH_CLUSTERS:
        raise ArgumentError(ONLY_ON_NVIDIA)
    strides = [stride * tiling.item_size for stride in tiling.strides[-2::-1]] or [0]
    axes = len(tiling.shape)
    layout = (tiling.shape[::-1], strides, tiling.box[::-1], [1] * axes)
    options = (0, SWIZZLES.index(tiling.swizzle), _L2_PROMOTION_128_BYTES, tiling.fills_nan)
    try:
        with gpu.current() as driver:
            room = driver.ffi.new("char[]", DESCRIPTOR_BYTES + _DESCRIPTOR_ALIGNMENT)
            made = room + -int(driver.ffi.cast("uintptr_t", room)) % _DESCRIPTOR_ALIGNMENT
            driver.call(
                "cuTensorMapEncodeTiled", made, tiling.data_type, axes, address, *layout, *options
            )
            return bytes(driver.ffi.buffer(made, DESCRIPTOR_BYTES))
    except DriverError as error:
        raise ArgumentError(f"the driver refuses this tensor map: {error}") from None


def required_blocks(cubin: bytes) -> Iterator[tuple[str, Triple]]:
    """Of the kernels with PTX's `.reqntid`, which the driver enforces but does not tell."""
    elf = Elf(cubin)
    for section in elf.sections:
        if not (name := elf.section_name(section)).startswith(_INFO):
            continue
        records, at = elf.contents(section), 0
        while at < len(records):
            kind, attribute, size = _RECORD.unpack_from(records, at)
            at += _RECORD.size
            if (kind, attribute) == (_SIZED, _REQUIRED_BLOCK):
                yield name.removeprefix(_INFO), struct.unpack_from("<3I", records, at)
            at += size * (kind == _SIZED)
