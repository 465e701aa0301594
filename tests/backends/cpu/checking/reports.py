"""Runs kernels on a checking device, and takes its reports apart.

A source marks the line of each planted bug with `// <- MARK`, so no test holds a line number.
"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import hsastream as hs

PRELUDE = """\
#define KERNEL extern "C" __global__ void
#define INDEX (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define FULL 0xffffffffu
"""

_ACCESS = re.compile(
    r"^  (?P<what>\S.*?) at (?P<file>.+?):(?P<line>\d+), "
    r"by work-item \((?P<item>[\d, ]+)\) of group \((?P<group>[\d, ]+)\)",
    re.MULTILINE,
)


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


class Side(NamedTuple):
    """One access of a report. What the order of the work-items decides is left as None."""

    what: str
    mark: str
    item: int | tuple[int, ...] | None = None
    group: int | tuple[int, ...] | None = None


def read(mark, item=None, group=None):
    return Side("read", mark, item, group)


def write(mark, item=None, group=None):
    return Side("write", mark, item, group)


def _coordinates(place):
    return ", ".join(map(str, [*np.atleast_1d(place), 0, 0][:3]))


class Report:
    def __init__(self, fault, files):
        self.text, self._files = str(fault), files
        self.headline = self.text.splitlines()[0].partition(" failed: ")[2]
        self.accesses = list(_ACCESS.finditer(self.text))

    def place(self, mark):
        """The file and the line that have this mark."""
        [place] = [
            (name, number)
            for name, text in self._files.items()
            for number, line in enumerate(text.splitlines(), 1)
            if line.endswith(f"// <- {mark}")
        ]
        return place

    def _matches(self, access, side):
        return (
            side.what in access["what"]
            and (access["file"], int(access["line"])) == self.place(side.mark)
            and (side.item is None or access["item"] == _coordinates(side.item))
            and (side.group is None or access["group"] == _coordinates(side.group))
        )

    def expect(self, headline, *sides):
        """`...` in the headline stands for any text. The sides may come in either order."""
        pattern = ".*".join(map(re.escape, headline.split("...")))
        assert re.match(rf"{pattern}(?!\w)", self.headline), self.text
        assert len(self.accesses) == len(sides), self.text
        assert any(
            all(map(self._matches, self.accesses, order)) for order in (sides, sides[::-1])
        ), self.text


class Bench:
    def __init__(self, device, module, files):
        self.device, self.module, self._files = device, module, files

    @classmethod
    async def load(cls, device, source, *headers):
        if isinstance(source, Path):
            files = {str(path): path.read_text("utf-8") for path in (source, *headers)}
        else:
            files = {"kernel.hip": (source := PRELUDE + source)}
        return cls(device, await device.compile(source), files)

    async def _put(self, values):
        return [await self.device.upload(v) if type(v) is np.ndarray else v for v in values]

    async def run(self, name, *values, grid=1, block=1, **options):
        """Launches a sound kernel, and gives what its buffers then hold. Arrays are uploaded."""
        values = await self._put(values)
        async with self.device.open_stream() as stream:
            await stream.run(self.module[name], *values, grid=grid, block=block, **options)
        return [await each.download() for each in values if isinstance(each, hs.Buffer)]

    async def fault(self, name, *values, grid=1, block=1, **options):
        """Launches a kernel that has a bug, and gives the report."""
        kernel, values = self.module[name], await self._put(values)
        with pytest.raises(hs.KernelFault) as caught:
            async with self.device.open_stream() as stream:
                line = next_line()
                await stream.launch(kernel, *values, grid=grid, block=block, **options)
        assert caught.value.kernel is kernel
        return self.report(caught.value, line)

    def report(self, fault, line):
        assert line in str(fault)
        return Report(fault, self._files)


def next_line():
    """How a report names a launch on the line after the caller's."""
    caller = inspect.currentframe().f_back
    return f"\n  launched at {caller.f_code.co_filename}:{caller.f_lineno + 1}\n"
