"""The CUDA driver API: its declarations, its errors, and the primary context."""

import ctypes
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

from cffi import FFI

from hsastream.backends.base import DEFAULT_QUEUES, queues_wanted, ring_counts
from hsastream.backends.cuda import sanitizer
from hsastream.errors import DeviceUnavailable, Error
from hsastream.native import _cuda

LIBRARY = "libcuda.so.1"
LEAST_VERSION = 12040  # the first to list a module's kernels and their parameters
HOST_MAPPED = 1 | 2  # for cuMemHostAlloc: portable, and in the device's address space
LOCATION_DEVICE = 1  # a CUmemLocationType
_CAPTURE_MODE_RELAXED = 2

_STRUCTS = """
typedef struct {
    int allocation_type, handle_types, location_type, location_id;
    uint64_t rest[9];
} CUmemPoolProps;
typedef struct { int type, id; } CUmemLocation;
typedef struct { CUmemLocation location; int flags; } CUmemAccessDesc;
typedef struct {
    int id, padding;
    unsigned value[16];
} CUlaunchAttribute;
typedef struct {
    unsigned groups[3], block[3], shared;
    void *stream;
    CUlaunchAttribute *attributes;
    unsigned count;
} CUlaunchConfig;
"""
_FUNCTIONS = """
int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuGetErrorName(int status, const char **name);
int cuGetErrorString(int status, const char **text);
int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int index);
int cuDeviceGetName(char *name, int size, int device);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceTotalMem_v2(size_t *size, int device);
int cuDeviceCanAccessPeer(int *can, int device, int peer);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuCtxSynchronize(void);
int cuCtxGetLimit(size_t *value, int limit);
int cuCtxSetLimit(int limit, size_t value);

int cuStreamCreate(void **stream, unsigned flags);
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority);
int cuCtxGetStreamPriorityRange(int *least, int *greatest);
int cuStreamSynchronize(void *stream);
int cuStreamIsCapturing(void *stream, int *status);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphGetNodes(void *graph, void **nodes, size_t *count);
int cuGraphDestroy(void *graph);
int cuStreamDestroy_v2(void *stream);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, void *stream);
int cuStreamWaitEvent(void *stream, void *event, unsigned flags);
int cuEventSynchronize(void *event);
int cuEventDestroy_v2(void *event);

int cuMemPoolCreate(void **pool, const CUmemPoolProps *properties);
int cuMemPoolDestroy(void *pool);
int cuMemPoolGetAccess(int *flags, void *pool, CUmemLocation *location);
int cuMemPoolSetAccess(void *pool, const CUmemAccessDesc *map, size_t count);
int cuMemAllocFromPoolAsync(uint64_t *address, size_t size, void *pool, void *stream);
int cuMemFreeAsync(uint64_t address, void *stream);
int cuMemAlloc_v2(uint64_t *address, size_t size);
int cuMemFree_v2(uint64_t address);
int cuMemHostAlloc(uint64_t *address, size_t size, unsigned flags);
int cuMemFreeHost(uint64_t address);
int cuMemsetD8Async(uint64_t address, uint8_t value, size_t count, void *stream);

int cuLinkCreate_v2(unsigned count, int *options, void **values, void **link);
int cuLinkAddData_v2(void *link, int kind, const char *data, size_t size, const char *name,
                     unsigned count, int *options, void **values);
int cuLinkComplete(void *link, void **cubin, size_t *size);
int cuLinkDestroy(void *link);
int cuModuleLoadData(void **module, const char *image);
int cuModuleUnload(void *module);
int cuModuleGetFunctionCount(unsigned *count, void *module);
int cuModuleEnumerateFunctions(void **functions, unsigned count, void *module);
int cuModuleGetGlobal_v2(uint64_t *address, size_t *size, void *module, const char *name);
int cuFuncLoad(void *function);
int cuFuncGetName(const char **name, void *function);
int cuFuncGetAttribute(int *value, int attribute, void *function);
int cuFuncSetAttribute(void *function, int attribute, int value);
int cuFuncGetParamInfo(void *function, size_t index, size_t *offset, size_t *size);
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, void *function, int block,
                                                size_t shared);
int cuOccupancyMaxActiveClusters(int *count, void *function, const CUlaunchConfig *launch);
int cuTensorMapEncodeTiled(void *map, int type, unsigned axes, uint64_t address,
                           const uint64_t *shape, const uint64_t *strides, const unsigned *box,
                           const unsigned *steps, int interleave, int swizzle, int promotion,
                           int fill);
"""
_PARAMETERS = dict(re.findall(r"int (\w+)\((.*?)\);", _FUNCTIONS, re.DOTALL))
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_USUAL_CONNECTIONS, _MOST_CONNECTIONS = 8, 32
_OTHER_STREAMS = 3  # for allocating, for imports, and the default stream of other libraries
_opening = threading.Lock()


class Status(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NOT_FOUND = 500
    STREAM_CAPTURE_IMPLICIT = 906


class Attribute(IntEnum):
    """Of a device. The Y and Z of a dimension follow its X."""

    MAX_BLOCK_DIM_X = 2
    MAX_GRID_DIM_X = 5
    WARP_SIZE = 10
    MULTIPROCESSOR_COUNT = 16
    L2_CACHE_SIZE = 38
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    COOPERATIVE_LAUNCH = 95
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    MEMORY_POOLS_SUPPORTED = 115
    CAN_USE_64_BIT_STREAM_MEM_OPS = 122


class DriverError(Error):
    """A driver call failed. The backend's callers see one of the public errors instead."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@cache
def structs() -> Any:
    """*Blocking* at first. The `FFI` that knows the driver's structs."""
    ffi = FFI()
    ffi.cdef(_STRUCTS)
    return ffi


class _Library:
    """Each function gets its type on first use, from cffi's parser in C, which knows no structs.

    `cdef` would add 14 ms to the first direct call of a process.
    """

    def __init__(self) -> None:
        try:
            self._loaded = ctypes.CDLL(LIBRARY, os.RTLD_NOW | os.RTLD_NODELETE)
        except OSError as error:
            raise DeviceUnavailable(f"the NVIDIA driver is not installed: {error}") from None

    def address(self, name: str) -> Any:
        if (function := getattr(self._loaded, name, None)) is None:
            raise DeviceUnavailable(f"{LIBRARY} has no {name}; reinstall the NVIDIA driver")
        return _cuda.ffi.cast("void *", ctypes.cast(function, ctypes.c_void_p).value)

    def __getattr__(self, name: str) -> Any:
        if name not in _PARAMETERS:
            raise AttributeError(name)
        parameters = re.sub(r"CU\w+", "void", _PARAMETERS[name])
        function = _cuda.ffi.cast(f"int (*)({parameters})", self.address(name))
        setattr(self, name, function)
        return function


class Driver:
    """The loaded library. Any thread may call it."""

    ffi: Any = _cuda.ffi
    connections = _USUAL_CONNECTIONS  # how many streams run independently

    def __init__(self) -> None:
        self._library = _Library()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DriverError(self.describe(name, status), status)

    def undo(self, name: str, *arguments: object) -> None:
        """A clean-up. It fails only in a lost context, and must not hide the call that lost it."""
        with suppress(DriverError):
            self.call(name, *arguments)

    def get(self, ctype: str, name: str, *arguments: object) -> Any:
        """The result of a call that stores it through its first parameter."""
        result = self.ffi.new(f"{ctype} *")
        self.call(name, result, *arguments)
        return result[0]

    def started(self) -> bool:
        """By anyone in the process. compute-sanitizer would report the refusal that tells us."""
        count = self.ffi.new("int *")
        return not sanitizer.watching() and not self._library.cuDeviceGetCount(count)

    def default_queues(self) -> int:
        """Streams that share a connection hold each other up."""
        enough = self.connections >= _connections_for(DEFAULT_QUEUES)
        return DEFAULT_QUEUES if enough else _USUAL_CONNECTIONS

    def begin_capture(self, stream: Any) -> None:
        """In a mode that leaves every thread free to allocate and to wait."""
        self.call("cuStreamBeginCapture_v2", stream, _CAPTURE_MODE_RELAXED)

    def address(self, name: str) -> Any:
        """A function, for C to call."""
        return self._library.address(name)

    def describe(self, call: str, status: int) -> str:
        call = call.removesuffix("_v2")
        texts = self.ffi.new("const char *[2]")
        library = self._library
        if library.cuGetErrorName(status, texts) or library.cuGetErrorString(status, texts + 1):
            return f"CUDA error {status} from {call}"
        name, meaning = (self.ffi.string(text).decode() for text in texts)
        return f"{name} ({meaning}) from {call}"


class Gpu:
    """A device. It uses the primary context, which PyTorch and CuPy share."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self.capture_streams: list[Any] = []  # that no graph has at present
        self.handle: int = driver.get("int", "cuDeviceGet", index)
        self._context: Any = None

    @property
    def name(self) -> str:
        name = self.driver.ffi.new("char[256]")
        self.driver.call("cuDeviceGetName", name, len(name), self.handle)
        return str(self.driver.ffi.string(name), errors="replace")

    @cached_property
    def capability(self) -> int:
        """90 for sm_90."""
        major = self.attribute(Attribute.COMPUTE_CAPABILITY_MAJOR)
        return 10 * major + self.attribute(Attribute.COMPUTE_CAPABILITY_MINOR)

    def attribute(self, attribute: int) -> int:
        return int(self.driver.get("int", "cuDeviceGetAttribute", attribute, self.handle))

    @property
    def context(self) -> Any:
        """Never released: buffers may outlive the device that made them."""
        if self._context is None:
            self._context = self.driver.get("void *", "cuDevicePrimaryCtxRetain", self.handle)
        return self._context

    @contextmanager
    def current(self) -> Iterator[Driver]:
        """Makes the context this thread's, and then puts the caller's back.

        In the default capture mode, an allocation or a wait of ours would be refused while another
        library captures a graph on any thread, and would spoil that graph.
        """
        driver = self.driver
        mode = driver.ffi.new("int *", _CAPTURE_MODE_RELAXED)
        driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            driver.call("cuThreadExchangeStreamCaptureMode", mode)
            try:
                yield driver
            finally:
                driver.undo("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            driver.undo("cuCtxPopCurrent_v2", driver.ffi.new("void **"))


def _connections_for(queues: int) -> int:
    return min(sum(ring_counts(queues).values()) + _OTHER_STREAMS, _MOST_CONNECTIONS)


@contextmanager
def _enough_connections() -> Iterator[int]:
    """By default streams share 8 hardware queues, and hold each other up there.

    Each one more makes the driver slower to report a fault: 0.3 s with 8, 0.6 with 12, 3 with 32.

    The first `cuInit` of a process reads the variable. A user's own setting stands.
    """
    if _CONNECTIONS in os.environ:
        setting = os.environ[_CONNECTIONS]
        yield int(setting) if setting.isdecimal() else _USUAL_CONNECTIONS
        return
    os.environ[_CONNECTIONS] = str(
        count := _connections_for(max(queues_wanted.get(), _USUAL_CONNECTIONS))
    )
    try:
        yield count
    finally:
        del os.environ[_CONNECTIONS]


@cache
def _initialise() -> tuple[Gpu, ...]:
    driver = Driver()
    theirs = driver.started() and _CONNECTIONS not in os.environ
    with _enough_connections() as count:
        driver.connections = _USUAL_CONNECTIONS if theirs else count
        driver.call("cuInit", 0)
    if (version := driver.get("int", "cuDriverGetVersion")) < LEAST_VERSION:
        raise DeviceUnavailable(
            "expected an NVIDIA driver for CUDA 12.4 or later (release 550), but this one is for "
            f"CUDA {version // 1000}.{version % 1000 // 10}; update the driver"
        )
    return tuple(Gpu(driver, index) for index in range(driver.get("int", "cuDeviceGetCount")))


def gpus() -> tuple[Gpu, ...]:
    """Loads and initialises the driver on first use."""
    with _opening:
        return _initialise()


@contextmanager
def unavailable_on_error() -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        advice = ""
        if error.status == Status.NOT_INITIALIZED:
            advice = "; CUDA does not survive a fork, so start child processes with spawn"
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            advice = f"; CUDA_VISIBLE_DEVICES is {visible!r}"
        raise DeviceUnavailable(f"CUDA cannot be used: {error}{advice}") from None
