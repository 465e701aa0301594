"""Loaded modules and their kernels."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import count
from typing import Any

from hsastream.abi import usage
from hsastream.abi.elf import reading
from hsastream.abi.info import ArgInfo, KernelInfo
from hsastream.abi.packet import DispatchTemplate, Quantity, Triple, dispatch_template
from hsastream.abi.references import References
from hsastream.abi.tiling import Tiling
from hsastream.backends.base import Entry, Global, Loaded, Program, Rpc, Unplaced
from hsastream.backends.cuda import binary, fatbin, modes, rpc, sanitizer, variables
from hsastream.backends.cuda.driver import Attribute, Driver, DriverError, Gpu, Status
from hsastream.errors import DeviceLost, LoadError

# Keeps the device idle within a `with` block, or raises `DeviceLost`.
Pause = Callable[[], AbstractContextManager[object]]
# Gives the address and size of a module's variable, if it has one of that name.
Find = Callable[[str], tuple[int, int] | None]

_LIMIT_STACK_SIZE = 0
_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 5, 6
_JIT_INPUT_PTX = 1
_MODE_AT = 10  # the offset of a packet's `reserved`


class _Property(IntEnum):
    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    LOCAL_SIZE_BYTES = 3
    NUM_REGS = 4
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CLUSTER_SIZE_MUST_BE_SET = 10
    REQUIRED_CLUSTER_WIDTH = 11  # its height and depth follow
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14


class CudaEntry(Entry):
    references: Sequence[References]
    places: Mapping[str, tuple[int | Unplaced, int]]  # the address and size of each variable

    def __init__(self, gpu: Gpu, function: Any, find: Find, counts: Mapping[str, int]) -> None:
        """The context is current, and the device idle."""
        driver = gpu.driver
        # Left to the first launch, loading would hold every stream behind the running kernels.
        driver.call("cuFuncLoad", function)
        self.function = function
        self.replays: set[Loaded] = set()  # that launch it
        self._address = int(driver.ffi.cast("uintptr_t", function))
        self.info = _describe(gpu, function, counts)
        if found := find(rpc.RPC_VARIABLE + self.info.name):
            self.rpc = Rpc(found[1])
            *explicit, link = self.info.args
            link = replace(link, value_kind="hidden_mailbox")
            self.info = replace(self.info, args=(*explicit, link))
        self._gpu = gpu
        self._resident: dict[tuple[int, int, Triple | None], int] = {}
        if gpu.capability >= modes.FIRST_WITH_CLUSTERS:
            ask = partial(driver.get, "int", "cuFuncGetAttribute")
            x, y, z = (ask(_Property.REQUIRED_CLUSTER_WIDTH + axis, function) for axis in range(3))
            self.cluster = (x, y, z) if x else None
            self.needs_cluster = bool(ask(_Property.CLUSTER_SIZE_MUST_BE_SET, function))
            driver.call(
                "cuFuncSetAttribute", function, _Property.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
            )
        shared = gpu.attribute(Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        dynamic = shared - self.info.group_segment_fixed_size
        driver.call(
            "cuFuncSetAttribute", function, _Property.MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic
        )

    def globals(self) -> list[Global]:
        used = {
            each.variables[node].name: each.variables[node].writable
            for each in self.references
            for node in each.reached(self.info.name)
        }
        return [Global(*self.places[name], writes) for name, writes in used.items()]

    def template(self) -> DispatchTemplate:
        """Only `native/cuda` reads the packet, and it wants what `cuLaunchKernel` does."""
        size = self.info.kernarg_segment_size
        image, fields = dispatch_template(
            self._address, bytes(size), private_segment=size, grid=Quantity.GROUPS
        )
        bits = modes.packet_bits(cooperative=self.cooperative, cluster=self.cluster)
        image = image[:_MODE_AT] + bits.to_bytes(2, "little") + image[_MODE_AT + 2 :]
        return DispatchTemplate(image, fields)

    def launched(self, *, cooperative: bool, cluster: Triple | None) -> "CudaEntry":
        gpu = self._gpu
        if cooperative and not gpu.attribute(Attribute.COOPERATIVE_LAUNCH):
            raise LoadError("this GPU has no cooperative launches")
        if cluster and gpu.capability < modes.FIRST_WITH_CLUSTERS:
            raise LoadError(f"clusters need sm_90 or later, but this GPU is sm_{gpu.capability}")
        if cluster and math.prod(cluster) > modes.MOST_IN_CLUSTER:
            raise LoadError(f"a cluster has at most {modes.MOST_IN_CLUSTER} groups, not {cluster}")
        other = copy.copy(self)
        other.cooperative, other.cluster = cooperative, cluster
        return other

    def resident_groups(self, block: int, shared: int) -> int:
        if (key := (block, shared, self.cluster)) not in self._resident:
            self._resident[key] = modes.resident_groups(
                self._gpu, self.function, self.cluster, block, shared
            )
        return self._resident[key]

    def tensor_map(self, tiling: Tiling, address: int) -> bytes:
        return modes.encode(self._gpu, tiling, address)


class CudaProgram(Program):
    entries: list[CudaEntry]

    def __init__(self, gpu: Gpu, code: bytes, pause: Pause, *, reserves: bool = True) -> None:
        """Unless it `reserves` local memory now, a launch does, if it needs more."""
        self._gpu, self._pause, self._reserves = gpu, pause, reserves
        kind = binary.identify(code)
        if listing := usage.attached_listing(code):
            code = usage.attach(code, variables.usage_in(listing))
        try:
            with gpu.current() as driver:
                image = assemble(gpu, binary.ptx_text(code)) if kind == "ptx" else code
                cubins = _cubins(gpu, image)
                with reading():
                    references = variables.references(*cubins)
                    together = {name for each in cubins for name in variables.grid_users(each)}
                    prompt = {name for each in cubins for name in variables.never_waiting(each)}
                    blocks = dict(pair for each in cubins for pair in modes.required_blocks(each))
                    quietly = sanitizer.watching() and kind != "fatbin"
                    self._outline = sanitizer.outline(image) if quietly else None
                with pause():
                    self._load(driver, image, references)
        except DriverError as error:
            arch = f"sm_{gpu.capability}"
            raise LoadError(
                f"expected code that runs on {arch}, but the driver refused this {kind}: {error}\n"
                f"Build it with -arch={arch}, with a CUDA toolkit no newer than the driver."
            ) from None
        for entry in self.entries:
            entry.hidden_state = kind == "fatbin" or bool(references)
            entry.cooperative = entry.info.name in together
            entry.may_wait = entry.info.name not in prompt
            entry.info = replace(entry.info, reqd_workgroup_size=blocks.get(entry.info.name))

    def _load(self, driver: Driver, image: bytes, references: list[References]) -> None:
        self._module = driver.get("void *", "cuModuleLoadData", image)
        try:
            total = driver.get("unsigned", "cuModuleGetFunctionCount", self._module)
            functions = driver.ffi.new("void *[]", total)
            if total:
                driver.call("cuModuleEnumerateFunctions", functions, total, self._module)
            counts = self._outline.parameter_counts if self._outline else {}
            entries = (CudaEntry(self._gpu, each, self._find, counts) for each in functions)
            self.entries = [entry for entry in entries if entry.info.name != rpc.HIDDEN_KERNEL]
            names = {variable.name for each in references for variable in each.variables.values()}
            places = {n: self._find(n) or (Unplaced(), 1) for n in names}
            for entry in self.entries:
                entry.references, entry.places = references, places
                if self._reserves:
                    _reserve_stack(driver, entry.info)
        except BaseException:
            driver.undo("cuModuleUnload", self._module)
            raise

    def variable(self, name: str) -> tuple[int, int] | None:
        if "\0" in name:
            return None
        try:
            with self._gpu.current():
                return self._find(name)
        except DriverError as error:
            raise DeviceLost(str(error)) from None

    def _find(self, name: str) -> tuple[int, int] | None:
        if self._outline and name not in self._outline.symbols:
            return None
        return _variable(self._gpu.driver, self._module, name)

    def unload(self) -> None:
        # They are dropped too, and no CUDA graph should outlive its kernels.
        for replay in set[Loaded]().union(*(entry.replays for entry in self.entries)):
            replay.unload()
        # A lost context keeps its modules. The rings report the loss.
        with suppress(DeviceLost, DriverError), self._pause(), self._gpu.current() as driver:
            driver.call("cuModuleUnload", self._module)


def _cubins(gpu: Gpu, image: bytes) -> list[bytes]:
    """Those that show which variables the kernels of a cubin or a fatbin use."""
    with reading():  # and no further: PTX that the driver refuses may only be too new for it
        is_fatbin = binary.identify(image) == "fatbin"
        codes = fatbin.code_for(image, gpu.capability) if is_fatbin else [image]
        cubins = [code for code in codes if binary.identify(code) == "cubin"]
        texts = [code for code in codes if code not in cubins and binary.variable_names(code)]
    return cubins + [assemble(gpu, binary.ptx_text(text)) for text in texts]


def _variable(driver: Driver, module: Any, name: str) -> tuple[int, int] | None:
    size = driver.ffi.new("size_t *")
    try:
        return driver.get("uint64_t", "cuModuleGetGlobal_v2", size, module, name.encode()), size[0]
    except DriverError as error:
        if error.status in (Status.NOT_FOUND, Status.INVALID_VALUE):
            return None
        raise


def assemble(gpu: Gpu, ptx: bytes) -> bytes:
    """A cubin. This can take long, so it is kept apart from loading, which pauses the device."""
    with gpu.current() as driver:
        cubin = _link(driver, ptx)
    return usage.attach(cubin, variables.usage_in(ptx))


def _link(driver: Driver, ptx: bytes) -> bytes:
    ffi = driver.ffi
    log, link = ffi.new("char[16384]"), ffi.new("void **")
    options = ffi.new("int[]", [_JIT_ERROR_LOG_BUFFER, _JIT_ERROR_LOG_BUFFER_SIZE_BYTES])
    values = ffi.new("void *[]", [log, ffi.cast("void *", len(log) - 1)])
    driver.call("cuLinkCreate_v2", len(options), options, values, link)
    try:
        source = (_JIT_INPUT_PTX, ptx, len(ptx) + 1, b"kernel.ptx")
        driver.call("cuLinkAddData_v2", link[0], *source, 0, ffi.NULL, ffi.NULL)
        cubin, size = ffi.new("void **"), ffi.new("size_t *")
        driver.call("cuLinkComplete", link[0], cubin, size)
        return bytes(ffi.buffer(cubin[0], size[0]))
    except DriverError as error:
        details = ffi.string(log).decode(errors="replace")
        raise DriverError(f"{error}\n{details}".strip(), error.status) from None
    finally:
        driver.undo("cuLinkDestroy", link[0])


def _reserve_stack(driver: Driver, info: KernelInfo) -> None:
    """A launch that has to grow local memory waits for every kernel, holding the driver's lock."""
    size = info.private_segment_fixed_size
    if size <= driver.get("size_t", "cuCtxGetLimit", _LIMIT_STACK_SIZE):
        return
    try:
        driver.call("cuCtxSetLimit", _LIMIT_STACK_SIZE, size)
    except DriverError as error:
        raise LoadError(
            f"{info.name} needs {size} bytes of local memory for each thread, which the device "
            f"cannot reserve: {error}; make its local arrays smaller"
        ) from None


def _describe(gpu: Gpu, function: Any, counts: Mapping[str, int]) -> KernelInfo:
    driver = gpu.driver

    def read(which: _Property) -> int:
        return int(driver.get("int", "cuFuncGetAttribute", which, function))

    name = driver.ffi.string(driver.get("const char *", "cuFuncGetName", function)).decode()
    args = tuple(_parameters(driver, function, counts.get(name)))
    return KernelInfo(
        name=name,
        symbol=name,
        args=args,
        kernarg_segment_size=max((arg.offset + arg.size for arg in args), default=0),
        kernarg_segment_align=16,
        group_segment_fixed_size=read(_Property.SHARED_SIZE_BYTES),
        private_segment_fixed_size=read(_Property.LOCAL_SIZE_BYTES),
        max_flat_workgroup_size=read(_Property.MAX_THREADS_PER_BLOCK),
        wavefront_size=gpu.attribute(Attribute.WARP_SIZE),
        vgpr_count=read(_Property.NUM_REGS),
    )


def _parameters(driver: Driver, function: Any, total: int | None) -> Iterator[ArgInfo]:
    """The driver tells neither which are pointers nor how many there are, but refuses the next."""
    place = driver.ffi.new("size_t[2]")
    for index in count() if total is None else range(total):
        try:
            driver.call("cuFuncGetParamInfo", function, index, place, place + 1)
        except DriverError as error:
            if error.status == Status.INVALID_VALUE:
                return
            raise
        offset, size = place
        yield ArgInfo(offset=offset, size=size, value_kind="unknown" if size == 8 else "by_value")
