"""Gives direct calls to a GPU's driver, on the current stream of their tensors' library."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

from hsastream import backends
from hsastream.abi import dlpack
from hsastream.args.catalogue import Catalogue
from hsastream.args.declaration import Declaration
from hsastream.args.signature import Signature, SizedSignature
from hsastream.backends.base import DeviceInfo, Entry, Program, Rpc
from hsastream.compiler.base import Image
from hsastream.compiler.demangle import split_function
from hsastream.compiler.unit import Unit
from hsastream.debug.unguarded import NOT_OURS, Unguarded, labelled
from hsastream.direct.target import Target
from hsastream.errors import ArgumentError, LoadError
from hsastream.interop.libraries import Place
from hsastream.interop.tensors import Tensors
from hsastream.native._launch import Op, Span, launch_on


class _BareTensors(Tensors):
    """As Triton's launcher takes them: with any strides."""

    def _inspect(self, tensor: Any, key: Hashable, any_strides: bool) -> Span:
        return super()._inspect(tensor, key, True)


class Gpu(Target):
    """It stands where an Engine would, as the owner of its tables."""

    def __init__(self, place: Place, check: bool, *, bare: bool = False) -> None:
        self.place, self._checking = place, check
        self._driver = backends.open_driver(place)
        self.limits = self._driver.limits
        self._tensors = (_BareTensors if bare else Tensors)(self, place)
        self._unguarded = Unguarded()
        self.adopt = self._tensors.adopt
        self.launcher = 0 if check else self._driver.launcher

    def __repr__(self) -> str:
        return f"GPU {self.place[1]}"

    def load(self, unit: Unit) -> tuple[Program, Image]:
        driver = self._driver
        image = unit.compile(driver.compiler, driver.checking_options if self._checking else ())
        return driver.load(image), image

    def load_image(self, image: Image) -> Program:
        return self._driver.load(image)

    def info(self) -> DeviceInfo:
        """As `open_device` knows it."""
        return backends.info_of(self.place)

    def allocate(self, size: int) -> Any:
        """Bytes that a library's allocator reuses only behind its current stream."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            return torch.empty(size, dtype=torch.uint8, device=self.place[1])
        if cupy := sys.modules.get("cupy"):
            with cupy.cuda.Device(self.place[1]):
                return cupy.empty(size, "uint8")
        raise ArgumentError("a direct call takes scratch memory from PyTorch or CuPy: import one")

    def drain(self, spans: Iterable[Span], what: str) -> None:
        """Waits for the current streams of these tensors' libraries."""
        libraries = {self._tensors.library(span.tensor) for span in spans}
        for stream in {each.stream() for each in libraries if each.shows_stream}:
            if self._driver.capturing(stream):
                raise ArgumentError(f"{what} cannot be captured: call it once before the capture")
            self._driver.finish(stream, what)

    def table(
        self, program: Program, catalogue: Catalogue, entry: Entry, declaration: Declaration
    ) -> Signature:
        entry = declaration.apply(entry)
        if Rpc.CALLS in entry.rpc:
            raise LoadError(
                f"{split_function(entry.info.name)[0]} uses hs_call, for which a direct call has "
                "no handlers: launch it on a stream"
            )
        kind = SizedSignature if any(declaration.scratch) else Signature
        table = kind(self, self.limits, entry, declaration, (), catalogue.source)
        if isinstance(table, SizedSignature):
            table.allocate = self.allocate
        return table

    def call(
        self, table: Signature, args: tuple[Any, ...], grid: Any, block: Any, shared: Any
    ) -> bool:
        self.conclude(table, table.prepare(args, grid, block, shared, None))
        return True

    def conclude(self, table: Signature, left: Op | int) -> None:
        """Takes what a `Caller` has left: a launch to order, or the status of a failed one."""
        if isinstance(left, int):
            raise self._driver.error(left, table.name)
        if not left.tensors:
            return  # its grid is empty
        streams: list[int] = []
        hiding: list[Any] = []
        asked = None
        for span, _ in left.tensors:
            library = self._tensors.library(span.tensor)
            if not library.shows_stream:
                hiding.append(span.tensor)
            elif library is not asked:
                asked = library
                if (stream := library.stream()) not in streams:
                    streams.append(stream)
        if hiding or left.rpc or self._checking or len(streams) > 1:
            self._launch_with_care(table, left, streams, hiding)
        elif status := launch_on(self._driver.launcher, left, streams[0]):
            raise self._driver.error(status, table.name)

    def _launch_with_care(
        self, table: Signature, op: Op, streams: list[int], hiding: list[Any]
    ) -> None:
        driver = self._driver
        stream, *others = streams or [dlpack.default_stream(self.place)]
        if captured := [each for each in streams if driver.capturing(each)]:
            _check_capturable(table, op, bool(hiding), len(captured) == len(streams))
        if self._checking:
            for _, writes, label in labelled(op):
                if writes:
                    self._unguarded.tell(op, label, NOT_OURS)
        # Held until the kernel ends, since such a library cannot be made to wait for it.
        capsules = [self._tensors.library(each).export(each, stream) for each in hiding]
        for other in others:
            driver.follow(stream, other)
        if op.rpc and sys.stdout is not None:
            sys.stdout.flush()  # the driver writes past Python's buffer
        if status := launch_on(driver.launcher, op, stream):
            raise driver.error(status, table.name)
        for other in others:
            driver.follow(other, stream)
        if not captured and (capsules or op.rpc or self._checking):
            driver.finish(stream, table.name)


def _check_capturable(table: Signature, op: Op, hidden: bool, all_streams: bool) -> None:
    if op.rpc:
        reason = "it prints, so its call has to wait for it"
    elif hidden:
        reason = "one of its tensors' libraries hides its stream, so its call has to wait for it"
    elif not all_streams:
        reason = "the current stream of one of its tensors' libraries is not part of the capture"
    else:
        return
    raise ArgumentError(f"{table.name} cannot be captured into a graph: {reason}")
