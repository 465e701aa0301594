"""A tensor library on the fake device, which behaves as PyTorch does: its work goes to its current
stream, and nothing waits for it."""

import ctypes
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ctypes import POINTER, PYFUNCTYPE, byref, c_char_p, c_int, c_uint64, c_void_p, py_object

import numpy as np

from hsastream.abi import dlpack

from .control import loaded

PLACE = (dlpack.CUDA, 0)
DEFAULT_STREAM, PER_THREAD_STREAM = 0, 2
_NON_BLOCKING, _NOT_READY, _RELAXED = 1, 600, 2


class CudaError(Exception):
    pass


def call(name, *arguments):
    """Each integer goes in a register of its own, so one width serves all."""
    words = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
    if status := getattr(loaded(), name)(*words):
        raise CudaError(name, status)


def create(name, *arguments):
    call(name, byref(made := c_uint64()), *arguments)
    return made.value


def _ints(address, count):
    return np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(address))


class Library(AbstractContextManager):
    """Owns its streams and memory. Its gates open when it closes."""

    current = DEFAULT_STREAM

    def __init__(self):
        self._made, self._gates = ExitStack(), []
        call("cuInit", 0)
        call("cuCtxPushCurrent_v2", create("cuDevicePrimaryCtxRetain", 0))
        self._made.callback(create, "cuCtxPopCurrent_v2")

    def __exit__(self, *_):
        self.open_gates()
        self._made.close()

    def _own(self, making, undoing, *arguments):
        made = create(making, *arguments)
        self._made.callback(call, undoing, made)
        return made

    def stream(self):
        return self._own("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)

    def tensor(self, values, *, shows_stream=True):
        values = np.array(values, np.int32)
        address = self._own("cuMemAlloc_v2", "cuMemFree_v2", values.nbytes)
        _ints(address, values.size)[:] = values
        return (Tensor if shows_stream else HidingTensor)(address, values.size)

    def elsewhere(self, stream, tensor):
        """The same memory as a tensor of a second library, whose current stream never changes."""
        kind = type("Other", (HidingTensor,), {"__dlpack_c_exchange_api__": _table(lambda: stream)})
        return kind(tensor.address, tensor.size)

    def from_dlpack(self, producer):
        """The current stream follows the producer's work."""
        capsule = producer.__dlpack__(stream=Library.current or dlpack.default_stream(PLACE))
        found = dlpack.read(capsule)
        assert found.device == PLACE
        return Tensor(found.address, found.nbytes // 4, capsule)

    @contextmanager
    def on(self, stream):
        before, Library.current = Library.current, stream
        try:
            yield stream
        finally:
            Library.current = before

    @contextmanager
    def capturing(self):
        call("cuStreamBeginCapture_v2", Library.current, _RELAXED)
        try:
            yield
        finally:
            call("cuStreamEndCapture", Library.current, byref(graph := c_uint64()))
            call("cuGraphDestroy", graph)

    def hold(self):
        """Holds the current stream until the function that it returns is called."""
        word = self._own("cuMemHostAlloc", "cuMemFreeHost", 8, 0)
        call("fake_store", word, 0)
        call("cuStreamWaitValue64_v2", Library.current, word, 1, 0)
        self._gates.append(lambda: call("fake_store", word, 1))
        return self._gates[-1]

    def open_gates(self):
        while self._gates:
            self._gates.pop()()

    def busy(self, stream):
        status = loaded().cuStreamQuery(c_uint64(stream))
        assert status in (0, _NOT_READY)
        return bool(status)


class HidingTensor:
    """Integers. Only `__dlpack__` orders a consumer with its stream."""

    def __init__(self, address, size, owner=None):
        self.address, self.size, self._owner = address, size, owner

    def __getitem__(self, part):
        start, stop, _ = part.indices(self.size)
        return type(self)(self.address + 4 * start, stop - start, self)

    def fill(self, value):
        call("cuMemsetD32Async", self.address, value, self.size, Library.current)

    def copy_from(self, other):
        call("cuMemcpyAsync", self.address, other.address, 4 * self.size, Library.current)

    def tolist(self):
        """Waits for the current stream, and for no other."""
        values = np.empty(self.size, np.int32)
        call("cuMemcpyAsync", values.ctypes.data, self.address, values.nbytes, Library.current)
        return values.tolist()

    def __dlpack_device__(self):
        return PLACE

    def __dlpack__(self, stream=None, max_version=None):
        if stream != dlpack.NO_ORDERING:
            event = create("cuEventCreate", 0)
            call("cuEventRecord", event, Library.current)
            call("cuStreamWaitEvent", stream or DEFAULT_STREAM, event, 0)
            call("cuEventDestroy_v2", event)
        return dlpack.write(_ints(self.address, self.size), PLACE, max_version)


def _python(name, result, *parameters):
    return PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_TABLE_NAME, _FRESH = b"dlpack_exchange_api", b"dltensor_versioned"
_USED = b"used_" + _FRESH  # a capsule borrows its name


@PYFUNCTYPE(c_int, py_object, POINTER(c_void_p))
def _export(tensor, managed):
    capsule = tensor.__dlpack__(dlpack.NO_ORDERING, dlpack.VERSION)
    managed[0] = _python("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)(capsule, _FRESH)
    return _python("PyCapsule_SetName", c_int, py_object, c_char_p)(capsule, _USED)


_kept = []  # what the tables' capsules point to


def _table(current):
    @PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
    def show(_kind, _number, stream):
        stream[0] = current()
        return 0

    export, stream = (ctypes.cast(each, c_void_p).value for each in (_export, show))
    # Version 1.2, an older table, then allocate, export, import, describe and the current stream.
    table = (c_uint64 * 7)(1 | 2 << 32, 0, 0, export, 0, 0, stream)
    _kept.append((table, show))
    new_capsule = _python("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
    return new_capsule(ctypes.addressof(table), _TABLE_NAME, None)


class Tensor(HidingTensor):
    """Shows the current stream, through DLPack's exchange table."""

    __dlpack_c_exchange_api__ = _table(lambda: Library.current)
