"""Says which work a fault is put down to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hsastream.engine.task import Task
from hsastream.errors import KernelFault
from hsastream.log import logger

if TYPE_CHECKING:
    from hsastream.engine.engine import Engine


def running_kernels(task: Task) -> list[Any]:
    """The Task's kernel, or those of its graph that may be the one running."""
    if (op := task.op) is None:  # it has failed, and never will run
        return []
    if op.steps is None or task.queue is None:
        return [] if isinstance(op.subject, str) else [op.subject]
    steps = op.steps()
    # A graph of one packet is the backend's own, and reports no progress between its kernels.
    done = task.queue.completed() + 1 - task.first if task.position > task.first else -1
    if 0 <= done < len(steps):
        steps = steps[done : done + 1]
    return list(dict.fromkeys(step.subject for step in steps if not isinstance(step.subject, str)))


def describe(kernels: list[Any], stream: object) -> str:
    names = " or ".join(kernel.name for kernel in kernels)
    what = f"kernel {names}" if names else "a copy, fill or external call"
    return what if stream is None else f"{what} on {stream!r}"


def describe_running(task: Task) -> str:
    return describe(running_kernels(task), task.order.stream)


def kernel_fault(engine: Engine, suspects: list[Task], reason: str) -> KernelFault:
    launches = [task for task in suspects if running_kernels(task)] or suspects
    who = " or ".join(dict.fromkeys(map(describe_running, launches))) or "the device"
    for observer in engine.observers:
        reason = observer.explain(launches, reason)
    fault = KernelFault(f"{who} failed: {reason}")
    fault.candidates = tuple(map(engine.owner.future_of, launches))
    kernels = {kernel for task in launches for kernel in running_kernels(task)}
    streams = {task.order.stream for task in launches}
    fault.kernel = kernels.pop() if len(kernels) == 1 else None
    fault.stream = streams.pop() if len(streams) == 1 else None
    logger().info("kernel_fault", work=who, reason=reason)
    return fault
