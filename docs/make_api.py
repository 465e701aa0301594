"""Writes `api.md` from the docstrings. Run it with `make docs`."""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import hsastream as hs
from hsastream.backends.base import Limits

PAGE = Path(__file__).with_name("api.md")

INTRODUCTION = """\
# API reference

<!-- `make docs` writes this page from the docstrings: edit those. -->

All names are in `hsastream`, imported as `hs`. The [tutorial](tutorial.md) shows how they fit, and
`hsastream --help` lists the commands. Devices, modules, kernels, streams, futures, signals, buffers
and graphs have no constructors, and their classes cannot be subclassed."""

ERRORS = [name for name in hs.__all__ if hasattr(getattr(hs, name), "with_traceback")]
SECTIONS = {
    "Devices": "open_device devices Device DeviceInfo Limits DeviceStatistics",
    "Modules and kernels": "Module Kernel Bound Graph Placeholder placeholder cover exactly teams",
    "The direct call": "jit JitModule JitKernel",
    "Streams": "Stream Future Signal Message StreamStatistics",
    "Buffers": "Buffer unordered output TensorMap tensor_map",
    "Beside PyTorch and Triton": "External Strided strided TritonKernel triton",
    "Errors": " ".join(sorted(ERRORS, key=lambda name: name != "Error")),
    "Binaries": "inspect CodeObjectInfo KernelInfo ArgInfo",
    "trio code under asyncio": "from_asyncio enter_from_asyncio",
    "Benchmarks": " ".join(f"bench.{name}" for name in sorted(hs.bench.__all__, key=str.swapcase)),
}

# These are trio's classes, whose docstrings speak of trio and change with its releases.
FROM_TRIO = {
    hs.ClosedResourceError: "`trio.ClosedResourceError`: a stream or device was used once closed.",
    hs.WouldBlock: "`trio.WouldBlock`: `Stream.launch_nowait` found no room, and queued nothing.",
}


def find(name):
    if name == "Limits":  # users get one from `device.limits`, and never name the class
        return Limits
    return getattr(hs.bench if "." in name else hs, name.rpartition(".")[2])


def entries():
    return [(name, find(name)) for names in SECTIONS.values() for name in names.split()]


def members(kind):
    """The public methods and properties that a class defines."""
    described = (property, cached_property, classmethod)
    return [
        (name, getattr(kind, name))
        for name, member in vars(kind).items()
        if name[0] != "_" or (name == "__call__" and member.__doc__)
        if inspect.isfunction(member) or isinstance(member, described)
    ]


def docstring(thing):
    text = inspect.cleandoc(FROM_TRIO.get(thing) or thing.__doc__ or "")
    invented = isinstance(thing, type) and text.startswith(f"{thing.__name__}(")  # by dataclass
    return "" if invented else text


def markdown(text):
    def section(match):
        title, body = match[1], textwrap.dedent(match[2])
        if title == "Returns":
            return f"Returns: {body}"
        return f"{title}:\n\n" + re.sub(r"^(\w+): ", r"- `\1`: ", body, flags=re.MULTILINE)

    def example(match):
        return f"```py\n{textwrap.dedent(match[1]).strip()}\n```\n"

    text = re.sub(
        r"^Example::\n((?:\n| {4}.*\n)+)", example, text.replace("``", "`") + "\n", flags=re.M
    )
    return re.sub(r"^(Args|Attributes|Raises|Returns):\n((?: +.*\n)+)", section, text, flags=re.M)


def call(name, function):
    """How a function is called. The types are left to the docstring, as many are long unions."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    if inspect.isasyncgenfunction(inspect.unwrap(function)):
        prefix = "async with "
    return f"`{prefix}{name}{inspect.Signature(bare)}`"


def describe(name, thing, level=3):
    yield f"{'#' * level} `{name}`"
    if not isinstance(thing, type):
        if callable(thing):
            yield call(name.rpartition(".")[2] if level > 3 else f"hs.{name}", thing)
    elif issubclass(thing, Exception) and thing not in FROM_TRIO:
        yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    yield markdown(docstring(thing)).strip()
    for key, member in members(thing) if isinstance(thing, type) else ():
        yield from describe(f"{name}.{key}", member, level + 1)


def render():
    links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS)
    parts = [INTRODUCTION, " ·\n".join(links)]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += describe(name, find(name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
