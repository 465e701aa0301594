"""The sysfs files through which the KFD driver describes one CPU node and some GPU nodes."""

import os

# Each architecture's gfx_target_version and PCI device ID.
_CHIPS = {"gfx942": (90402, 0x74A1), "gfx90a": (90010, 0x740F)}
ARCHS = tuple(_CHIPS)
QUEUE_SLOTS = 24

# These agree with the C headers.
MAX_GPUS = 8
FIRST_GPU_ID = 4660
VRAM_SIZE = 4 << 30

_TOP = "sys/devices/virtual/kfd/kfd/topology"
_HEAP_SYSTEM, _HEAP_PUBLIC, _HEAP_PRIVATE = range(3)
_LINK_PCIE = 2
_AQL_DOORBELLS, _SRAM_ECC, _FIRMWARE_REPORTS_EXCEPTIONS = 2 << 12, 1 << 26, 1 << 29
_LINK_ENABLED, _LINK_NO_ATOMICS = 1, 4 | 8


def describe(
    arch: str, gpus: int, small_bar: bool, no_atomics: bool = False, queue_slots: int = QUEUE_SLOTS
) -> dict[str, str]:
    """Return the text of each file, by its path from the root."""
    if arch not in ARCHS:
        raise ValueError(f"arch must be one of {', '.join(ARCHS)}, not {arch!r}")
    if not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"gpus must be from 1 to {MAX_GPUS}, not {gpus}")
    # With a small BAR the heap is private and the CPU has no link to the GPU: HIP goes by the link.
    nodes = [_cpu_node(links=0 if small_bar else gpus)]
    nodes += [_gpu_node(arch, gpu, small_bar, not no_atomics, queue_slots) for gpu in range(gpus)]
    files = {
        "proc/modules": "amdgpu 1 0 - Live 0x0\n",
        "sys/module/amdgpu/initstate": "live\n",
        f"{_TOP}/generation_id": "1\n",
        f"{_TOP}/system_properties": _table(platform_oem=0, platform_id=0, platform_rev=0),
    }
    for number, node in enumerate(nodes):
        files |= {f"{_TOP}/nodes/{number}/{name}": text for name, text in node.items()}
    return files


def _table(**values: int) -> str:
    return "".join(f"{name} {value}\n" for name, value in values.items())


def _link(source: int, target: int, atomics: bool = True) -> str:
    flags = _LINK_ENABLED if atomics else _LINK_ENABLED | _LINK_NO_ATOMICS
    return _table(
        type=_LINK_PCIE,
        node_from=source,
        node_to=target,
        weight=20,
        max_bandwidth=64000,
        flags=flags,
    )


def _bank(heap: int, size: int) -> str:
    return _table(heap_type=heap, size_in_bytes=size, flags=0, width=64, mem_clk_max=1600)


def _cache(level: int, kilobytes: int, first_simd: int) -> str:
    return _table(
        processor_id_low=first_simd, level=level, size=kilobytes, cache_line_size=128, type=9
    )


def _cpu_node(links: int) -> dict[str, str]:
    properties = _table(
        cpu_cores_count=os.cpu_count() or 1,
        simd_count=0,
        mem_banks_count=1,
        caches_count=0,
        io_links_count=links,
        cpu_core_id_base=0,
        max_engine_clk_ccompute=3000,
    )
    return {
        "gpu_id": "0\n",
        "properties": properties,
        "mem_banks/0/properties": _bank(_HEAP_SYSTEM, 8 << 30),
        **{f"io_links/{index}/properties": _link(0, index + 1) for index in range(links)},
    }


def _gpu_node(arch: str, index: int, small_bar: bool, atomics: bool, slots: int) -> dict[str, str]:
    version, device_id = _CHIPS[arch]
    first_simd = 4096 * (index + 1)
    properties = _table(
        cpu_cores_count=0,
        simd_count=16,
        mem_banks_count=1,
        caches_count=2,
        io_links_count=1,
        simd_id_base=first_simd,
        max_waves_per_simd=8,
        lds_size_in_kb=64,
        wave_front_size=64,
        array_count=1,
        simd_arrays_per_engine=1,
        cu_per_simd_array=4,
        simd_per_cu=4,
        max_slots_scratch_cu=32,
        gfx_target_version=version,
        vendor_id=0x1002,
        device_id=device_id,
        domain=index,  # and one bus number for all, as on some hosts
        location_id=1 << 8,
        drm_render_minor=128 + index,
        num_sdma_engines=2,
        num_sdma_queues_per_engine=8,
        num_cp_queues=slots,
        num_gws=64 if arch == "gfx942" else 0,  # gfx90a's kernels would use it; it is not modelled
        max_engine_clk_fcompute=2100,
        fw_version=150,
        capability=_AQL_DOORBELLS | _SRAM_ECC | _FIRMWARE_REPORTS_EXCEPTIONS,
        sdma_fw_version=20,
        unique_id=index + 1,
        num_xcc=1,
    )
    return {
        "gpu_id": f"{FIRST_GPU_ID + index}\n",
        "properties": properties,
        "mem_banks/0/properties": _bank(_HEAP_PRIVATE if small_bar else _HEAP_PUBLIC, VRAM_SIZE),
        "caches/0/properties": _cache(1, 32, first_simd),
        "caches/1/properties": _cache(2, 4096, first_simd),
        "io_links/0/properties": _link(index + 1, 0, atomics),
    }
