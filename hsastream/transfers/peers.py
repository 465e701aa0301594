"""Carries bytes straight from one device's memory into another's.

The target's device reads the source, with a copy in one of its own rings. So whatever becomes of
either device, a buffer is written only by work that its own device knows of and waits for.
"""

import os
import weakref
from functools import partial

import numpy as np

from hsastream.abi.packet import HOST_MEMORY, PEER_MEMORY
from hsastream.engine.engine import Engine
from hsastream.engine.memory import BYTE, Region, keeper
from hsastream.engine.order import Order
from hsastream.errors import OutOfMemory
from hsastream.log import logger
from hsastream.native._launch import Allocation, Op, Span, copy_op
from hsastream.runtime.runtime import Runtime, runtime_of
from hsastream.transfers.staging import get_now, put_now, untracked

_TRIAL_BYTES = 256 << 10  # enough to be given to a copy engine


class _Link:
    """What a device knows of one peer."""

    def __init__(self) -> None:
        self.admitted: weakref.WeakSet[Region] = weakref.WeakSet()  # ours, which the peer reaches
        self.sound: bool | None = None  # whether what we read from it arrives, once that is tried


class _Links(weakref.WeakKeyDictionary[Engine, _Link]):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()


def _link(ours: Engine, peer: Engine) -> _Link:
    return runtime_of(ours).part(_Links).setdefault(peer, _Link())


def _region(span: Span) -> Region | None:
    """Who may reach other memory, such as a library's or a module's, is not ours to change."""
    owner = None if span.on_host else keeper(span.allocation).owner
    return owner if isinstance(owner, Region) else None


async def connect(target: Span, source: Span) -> bool:
    """Readies these bytes for `pull_op`, or returns False. All work on them has finished."""
    peers = target.engine.backend.is_peer(source.engine.backend)
    if not (peers and source.nbytes and _region(target) and _region(source)):
        return False
    link = _link(target.engine, source.engine)
    try:
        if link.sound is None:
            link.sound = await _try_out(runtime_of(target.engine), runtime_of(source.engine))
        return link.sound and await _prepare(target, source)
    except OutOfMemory:  # the way through the host takes no device memory
        return False


def pull_op(target: Span, source: Span) -> Op:
    """A copy for the target's device. The source stays valid for it, even if its device closes."""
    source.engine.check_open()
    loan = Allocation("device", keeper(source.allocation))
    source.engine.resources.pool.lent.add(loan)
    op = copy_op(target, Span(target.engine, loan, None, source.address, source.nbytes, (), BYTE))
    op.flags |= PEER_MEMORY | HOST_MEMORY  # a peer is as far outside the caches as the host is
    return op


async def _prepare(target: Span, source: Span) -> bool:
    if not (await _admit(source, target.engine) and await _admit(target, source.engine)):
        return False
    # This takes all that the source's kernels wrote out of their cache, where no peer looks.
    await _download(untracked(source, 0, 1))
    return True


async def _admit(span: Span, peer: Engine) -> bool:
    engine, region = span.engine, _region(span)
    assert region is not None
    admitted = _link(engine, peer).admitted
    if region not in admitted:
        engine.check_open()
        admit = partial(engine.backend.admit, peer.backend, region.address)
        # The job has the span, so that the region is not freed under it.
        if await runtime_of(engine).run_blocking(admit, lambda _: span):
            admitted.add(region)
    return region in admitted


async def _try_out(into: Runtime, out_of: Runtime) -> bool:
    """Behind an IOMMU, GPUs that the driver calls peers can lose bytes and report success."""
    target, source = [await each.allocate(_TRIAL_BYTES, "device") for each in (into, out_of)]
    sent, received = np.frombuffer(os.urandom(_TRIAL_BYTES), BYTE), np.empty(_TRIAL_BYTES, BYTE)
    staged = await out_of.allocate(_TRIAL_BYTES, "host")
    put_now(staged, BYTE, sent)
    await _run(copy_op(source, staged))
    reason = "the driver refused access"
    if await _prepare(target, source):
        await _run(pull_op(target, source))
        get_now(await _download(target), BYTE, received)
        if np.array_equal(sent, received):
            return True
        reason = "a trial copy arrived damaged"
    devices = {"target": repr(into.engine), "source": repr(out_of.engine)}
    logger().warning("peer_copies_go_through_host", reason=reason, **devices)
    return False


async def _download(span: Span) -> Span:
    staged = await runtime_of(span.engine).allocate(span.nbytes, "host")
    await _run(copy_op(staged, span))
    return staged


async def _run(op: Op) -> None:
    runtime, order = runtime_of(op.engine), Order(op.engine)
    order.traceable = False
    await runtime.wait(await runtime.submit(order, op))
