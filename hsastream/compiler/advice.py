"""Adds to a compiler's log what to do about source that cannot be a portable kernel."""

import re

from hsastream.compiler.source import full_text, name_of

_HOST_HEADERS = "iostream|fstream|sstream|iomanip|vector|string|map|chrono|random|thread|memory"
_LIBRARIES = (
    r"(hip)?cub/|thrust/|cupy/|pycuda-|rocprim/|cuda/|mma\.h"
    r"|(cu|hip|roc)(rand|blas|fft|sparse|wmma)"
)
_TORCH = r"(torch|ATen|c10|THC?|pybind11)/|Python\.h"
_MAIN = re.compile(r"^\s*(int|void)\s+main\s*\(", re.MULTILINE)
_ADVICE = {
    r"CUtensorMap|__cluster_dims__|this_cluster|cluster_group": (
        "Clusters and TMA are only on NVIDIA's GPUs, from sm_90 on. There, <cuda.h> has "
        "CUtensorMap, and <cooperative_groups.h> has the clusters."
    ),
    rf"#\s*include\s*[<\"]({_TORCH})": (
        "PyTorch's headers are for host code, and only device code is compiled. Leave out this "
        "include, the functions that take a torch::Tensor, and the bindings. Keep the kernels, "
        "with pointers and sizes in place of accessors, and pass them tensors from Python. Name "
        "the types of a template with instances=, in place of AT_DISPATCH."
    ),
    rf"<<<|__hipPushCallConfiguration|\bint main\s*\(|\bstd::c(out|err)\b"
    rf"|[<\"]({_HOST_HEADERS})[>\"]"
    r"|\b(cuda|hip)(Malloc|Free|Mem(cpy|set)|Device|Stream|Event|Launch|[GS]et|Error)": (
        "This looks like host code, and only device code is compiled. Remove main(), kernel "
        "launches, runtime calls and host headers, or put them under #if 0. Allocate, copy and "
        "launch from Python."
    ),
    r"Assembler messages|<inline asm>|constraint.* in .?asm|(impossible|output) constraint"
    r"|output constraint \d+ must specify": (
        "This device cannot assemble the inline assembly. Inline PTX runs only on NVIDIA GPUs: "
        "use an intrinsic, or put it under #ifdef __CUDACC_RTC__ with plain C++ after #else."
    ),
    r"\b(tex|surf)([123]D|Cubemap)|\b(cuda|hip)(Texture|Surface)Object_t|\btexture\s*<": (
        "Textures and surfaces are not supported. Pass a buffer as a pointer and index it, with "
        "any clamping and interpolation written out."
    ),
    rf"\b({_LIBRARIES})\S*(' file not found|: No such file)"
    rf"|cannot open source file \"({_LIBRARIES})": (
        "This header belongs to a vendor's library, which is not built in and does not run on "
        "every device. Remove it if only host code needs it. Otherwise name its folder with -I on "
        "that vendor's GPUs, and write the operation out for the others."
    ),
    r"helper_math\.h": 'helper_math.h needs language="cuda".',
    r"unrecognized token\s+\ufeff": "Save this header without its byte order mark.",
    r"include/c\+\+/\S+ error": (
        "Only part of the C++ library is on every device: <array>, <initializer_list>, <limits>, "
        "<type_traits>, <utility>, the C headers, and min, max and clamp of <algorithm>. Remove "
        "any other header that only host code needs."
    ),
}


def explain(log: str, source: str) -> str:
    """Also drops the lines about the files of ours that include the user's."""
    ours = r"module\.cpp" if name_of(source) == "kernel.hip" else r"module\.cpp|kernel\.hip"
    log = re.sub(rf"(?m)^(In file included| +) from ({ours}):\d+[:,]\n", "", log)
    # A compiler may give up in the headers of a whole program, long before it comes to main.
    evidence = log + "\nint main(" * bool(_MAIN.search(full_text(source)))
    advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, evidence))
    return "\n\n".join([log, *advice])
