"""The code objects of one binary, loaded and initialised."""

from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack

from hsastream.amdgpu import code_object, containers, copies, hidden, unsupported, variables
from hsastream.amdgpu.code_object import CodeObject
from hsastream.backends.base import Program
from hsastream.backends.hsa import children, offload
from hsastream.backends.hsa.agent import Agent, Allocator
from hsastream.backends.hsa.barriers import GridBarriers
from hsastream.backends.hsa.caches import Caches
from hsastream.backends.hsa.entry import HsaEntry, Services
from hsastream.backends.hsa.executable import Executable
from hsastream.backends.hsa.heap import DeviceHeap
from hsastream.backends.hsa.init_kernels import InitKernelRunner, Stuck
from hsastream.backends.hsa.ports import ProgramPorts, find_client
from hsastream.backends.hsa.protocols.buffered import Formats
from hsastream.backends.hsa.runtime import reported_as
from hsastream.errors import Error, LoadError
from hsastream.log import logger

FINI_SECONDS = 10.0  # nothing else could end the wait: it may be the device's close that unloads

_leaked: list[ExitStack] = []


def _distinct(found: list[tuple[CodeObject, HsaEntry]]) -> list[HsaEntry]:
    """Keeps the first of the copies that can stand for one another."""
    counts = Counter(entry.info.name for _, entry in found)
    kept: dict[Hashable, HsaEntry] = {}
    for code, entry in found:
        name = entry.info.name
        kept.setdefault(copies.identity(code, name) if counts[name] > 1 else name, entry)
    return list(kept.values())


class HsaProgram(Program):
    """Each code object is an executable to itself, since their symbols may clash."""

    def __init__(
        self,
        gpu: Agent,
        allocator: Allocator,
        heap: DeviceHeap,
        init_runner: InitKernelRunner,
        caches: Caches,
        barriers: GridBarriers,
        binary: bytes,
    ) -> None:
        self._gpu, self._allocator, self._heap, self._init_runner = (
            gpu,
            allocator,
            heap,
            init_runner,
        )
        self._caches, self._barriers = caches, barriers
        self._executables: list[Executable] = []
        self._finalisers: list[HsaEntry] = []
        self._handles: set[str] = set()
        self._release = ExitStack()
        with reported_as(LoadError, "ROCr could not list what the device runs"):
            targets = gpu.targets()
        parts = [(part, code_object.parse(part)) for part in containers.select(binary, targets)]
        for part, code in parts:
            unsupported.check(part, code)
        try:
            found = [(code, entry) for part, code in parts for entry in self._start(part, code)]
            caches.expect_kernels()
        except Stuck:
            _leaked.append(self._release)
            raise
        except BaseException:
            self.unload()
            raise
        caches.invalidate()
        self.entries = _distinct(found)

    def _start(self, binary: bytes, code: CodeObject) -> list[HsaEntry]:
        refusal = f"ROCr refused this version {code.version} code object for {code.target}"
        with reported_as(LoadError, refusal):
            entries = self._load(binary, code)
        with reported_as(LoadError, "cannot run the module's init kernel"):
            for entry in entries:
                if entry.info.kind == "init":
                    self._init_runner.run(entry)
        self._finalisers += (entry for entry in entries if entry.info.kind == "fini")
        return [entry for entry in entries if entry.info.kind not in ("init", "fini")]

    def _load(self, binary: bytes, code: CodeObject) -> list[HsaEntry]:
        executable = Executable(self._gpu, binary, self._release)
        self._executables.append(executable)

        def listed(kind: str) -> bool:
            return any(hidden.slot(kernel, kind) is not None for kernel in code.kernels.values())

        if listed(hidden.MULTIGRID):
            self._barriers.prepare()
        services = Services(
            Formats(code.printf_formats) if code.printf_formats else None,
            self._open_ports(code, executable),
            self._heap.control() if listed(hidden.HEAP) else 0,
            variables.references(binary, code),
            hidden.enqueue_handles(code),
            self._barriers,
        )
        regions = offload.prepare(self._gpu, self._allocator, code, executable, self._release)
        entries = [
            HsaEntry(code, info, executable.kernel_object(info.symbol), services, regions.get(name))
            for name, info in code.kernels.items()
        ]
        self._handles |= services.handles
        return children.prepare(self._gpu, code, executable, entries)

    def _open_ports(self, code: CodeObject, executable: Executable) -> ProgramPorts | None:
        if (client := find_client(code)) is None:
            return None
        if (variable := executable.variable(client.symbol)) is None:
            raise LoadError(
                f"the code object uses LLVM libc's RPC but does not export {client.symbol}. "
                "Link it so that the symbol stays visible."
            )
        ports = ProgramPorts(self._gpu, self._allocator, code, client, variable[0])
        self._release.callback(ports.close)
        return ports

    def variable(self, name: str) -> tuple[int, int] | None:
        if name in self._handles:
            return None
        found = [place for part in self._executables if (place := part.variable(name))]
        if len(found) > 1:
            raise LoadError(
                f"{len(found)} of the binary's code objects each have their own {name!r}. "
                "Rename them, or link the device code as one (-fgpu-rdc)."
            )
        return found[0] if found else None

    def finalise(self) -> None:
        """Runs the fini kernels, once. No caller is left to raise a failure to, so it is logged."""
        while self._finalisers:
            try:
                self._init_runner.run(self._finalisers.pop(), FINI_SECONDS)
            except Error as error:
                logger().warning("fini_failed", reason=str(error))
                if isinstance(error, Stuck):
                    _leaked.append(self._release.pop_all())
                    self._finalisers.clear()

    def unload(self) -> None:
        self.finalise()
        self._caches.before_freeing()
        self._release.close()
