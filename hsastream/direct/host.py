"""Runs direct calls on the host: the calling thread drives an Engine, with no event loop."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from hsastream import backends
from hsastream.args.catalogue import Catalogue
from hsastream.args.declaration import Declaration
from hsastream.args.signature import Signature
from hsastream.backends.base import Entry, Priority, Program
from hsastream.compiler.base import Image
from hsastream.compiler.unit import Unit
from hsastream.debug.checking import Checker
from hsastream.debug.guards import Guards
from hsastream.direct.target import Target
from hsastream.engine.engine import Engine
from hsastream.engine.order import Order
from hsastream.engine.resources import Code
from hsastream.engine.rpc import Session
from hsastream.engine.task import QUEUED, Task
from hsastream.errors import KernelFault
from hsastream.interop.tensors import Tensors
from hsastream.native._core import lib
from hsastream.native._launch import Op, bump_versions
from hsastream.rpc.requests import CALL_FAILED, Call, Print
from hsastream.runtime.code import LoadedCode
from hsastream.runtime.loops import start_thread

_SPIN_NANOSECONDS = 50_000  # about what it costs to sleep and be woken
_GRACE_SECONDS = 1.0  # for a kernel whose caller was interrupted


class _Hooks:
    def behind(self) -> bool:
        return False

    def print(self, session: Session, request: Print) -> None:
        file = sys.stderr if request.stderr else sys.stdout
        try:
            file.write(request.text.decode(errors="replace"))
        except Exception as error:
            session.fail(error)

    def call(self, session: Session, request: Call) -> None:
        session.abort("a direct call has no handlers for hs_call: launch the kernel on a stream")
        request.answer(CALL_FAILED % 2**64)

    def kernel_ended(self, session: Session) -> None:
        pass

    def refuse(self, session: Session) -> None:
        pass

    def stop(self) -> None:
        pass


class _Nobody:
    """The owner of an engine that has no Device and no futures."""

    device: object = None
    future_of: Callable[[Task], object] = staticmethod(lambda task: None)

    def wait(self, task: Task, future: object = None) -> NoReturn:
        raise NotImplementedError("a direct call has no event loop")


class Host(Target):
    """It runs one kernel at a time, as each has all the cores."""

    def __init__(self, check: bool) -> None:
        self._engine = engine = Engine(backends.HOST, 1, check, threading.get_ident(), start_thread)
        engine.owner = _Nobody()
        engine.adopt = Tensors(engine, engine.backend.dlpack_device, arrays=True).adopt
        if check:
            engine.observers.append(Checker(engine, Guards(engine)))
        self._order = self._new_order()
        self._turn = threading.RLock()  # so that a signal handler gets an error, and no deadlock
        self._running = False

    def _new_order(self) -> Order:
        order = Order(self._engine, Priority.NORMAL)
        order.hooks = _Hooks()
        return order

    def load(self, unit: Unit) -> tuple[Program, Image]:
        backend = self._engine.backend
        first = backend.checking_options if self._engine.checking else ()
        image = unit.compile(backend.compiler, first)
        return backend.load(image), image

    def table(
        self, program: Program, catalogue: Catalogue, entry: Entry, declaration: Declaration
    ) -> Signature:
        """Each has histories of its own for the variables, since no two kernels overlap."""
        loaded = LoadedCode(self._engine, Code(program), catalogue)
        return loaded.signature(entry, declaration)

    def call(
        self, table: Signature, args: tuple[Any, ...], grid: Any, block: Any, shared: Any
    ) -> bool:
        engine = self._engine
        with self._turn:
            if self._running:
                raise RuntimeError("a direct call cannot be made while its thread is in another")
            if not self.usable:
                return False
            engine.thread = engine.queues.thread = threading.get_ident()
            engine.resources.pool.thread = engine.thread
            op = table.prepare(args, grid, block, shared, ())
            bump_versions(op)
            try:
                self._running = True
                task = self._order.submit(op)
                self._wait(task)
            except BaseException:
                self._recover(op)
                raise
            finally:
                self._running = False
            if (failure := task.failure) is None:
                return True
            self._forget_failure(op)
        failure.forget()
        if isinstance(failure.error, KernelFault):
            failure.error.candidates = ()
        raise failure.error

    def _wait(self, task: Task) -> None:
        if task.state == QUEUED:
            lib.hs_spin(task.queue.ring, task.position, _SPIN_NANOSECONDS)
            task.reap()
        while not task.finished():
            self._engine.block_until_finished(task, lambda: False)
        self._engine.settle()

    def _forget_failure(self, op: Op) -> None:
        """The caller is told, and later calls owe nothing to this one."""
        self._order = self._new_order()
        for span, _ in op.accesses:
            if span.history is not None:
                span.history.forget_failures(span.address, span.nbytes)

    def _recover(self, op: Op) -> None:
        """After Ctrl-C. A kernel that does not end is left behind, with its engine and tensors."""
        engine, deadline = self._engine, time.monotonic() + _GRACE_SECONDS
        self.usable = False
        try:
            for task in [*engine.unfinished(), *engine.queues.in_flight()]:
                engine.block_until_finished(task, lambda: time.monotonic() > deadline)
            self.usable = not engine.unfinished()
        finally:
            if self.usable:
                self._forget_failure(op)
            else:
                engine.release(stuck=True)
