"""Just enough of HIP and hiprtc, through ctypes."""

import ctypes
import os
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache

import numpy as np

COPY_DEFAULT = 4
HOST_COHERENT = 0x40000000


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/lib{name}.so")


def call(name: str, *args: object) -> None:
    library = _library("hiprtc" if name.startswith("hiprtc") else "amdhip64")
    if status := getattr(library, name)(*args):
        raise RuntimeError(f"{name} returned {status}")


def create(name: str, *args: object) -> c_void_p:
    """Call a function whose first parameter receives a handle."""
    handle = c_void_p()
    call(name, byref(handle), *args)
    return handle


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    call(f"hiprtcGet{what}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value + 1)
    call(f"hiprtcGet{what}", program, content)
    return content.raw


def build(source: str, *options: str) -> bytes:
    program = create("hiprtcCreateProgram", source.encode(), b"kernels.hip", 0, None, None)
    words = [word.encode() for word in (f"--offload-arch={os.environ['VGPU_ARCH']}", *options)]
    try:
        call("hiprtcCompileProgram", program, len(words), (c_char_p * len(words))(*words))
    except RuntimeError as error:
        raise RuntimeError(_fetch(program, "ProgramLog").decode()) from error
    return _fetch(program, "Code")


def address(array: np.ndarray) -> c_void_p:
    return c_void_p(array.ctypes.data)


def upload(array: np.ndarray) -> c_void_p:
    pointer = create("hipMalloc", c_size_t(array.nbytes))
    call("hipMemcpy", pointer, address(array), c_size_t(array.nbytes), COPY_DEFAULT)
    return pointer


def download(pointer: c_void_p, array: np.ndarray) -> None:
    call("hipMemcpy", address(array), pointer, c_size_t(array.nbytes), COPY_DEFAULT)


def shared_words(count: int) -> np.ndarray:
    """Zeroed host memory that a running kernel can see."""
    pointer = create("hipHostMalloc", c_size_t(4 * count), HOST_COHERENT)
    words = np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint32)), [count])
    words[:] = 0
    return words


class Module:
    def __init__(self, code: bytes) -> None:
        self._code = code
        self._handle = create("hipModuleLoadData", code)

    def launch(
        self, name: str, groups: int, size: int, *pointers: c_void_p, stream: c_void_p | None = None
    ) -> None:
        kernel = create("hipModuleGetFunction", self._handle, name.encode())
        args = (c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        call("hipModuleLaunchKernel", kernel, groups, 1, 1, size, 1, 1, 0, stream, args, None)

    def run(self, name: str, groups: int, size: int, out: np.ndarray, *inputs: np.ndarray) -> None:
        """Run a kernel on copies of the arrays, and bring the first one back."""
        pointers = [upload(array) for array in (out, *inputs)]
        self.launch(name, groups, size, *pointers)
        download(pointers[0], out)
        for pointer in pointers:
            call("hipFree", pointer)
