"""Opens a device."""

import contextlib
from collections.abc import AsyncIterator

from hsastream.api.device import Device, new_device
from hsastream.api.future import future_of
from hsastream.errors import ArgumentError
from hsastream.runtime.lifetime import running
from hsastream.runtime.loops import protected
from hsastream.switches import switched_on

MOST_QUEUES = 64


@contextlib.asynccontextmanager
@protected
async def open_device(
    name: str | None = None,
    *,
    queues: int | None = None,
    grace: float = 2,
    check: bool | None = None,
) -> AsyncIterator[Device]:
    """Opens a device, for ``async with``, under trio or asyncio.

    Leaving the block normally waits for streams that are still open. Any failure that nothing has
    raised is raised here. A lone exception leaves the block unwrapped.

    Args:
      name: ``"hsa"``, ``"cuda"`` or ``"cpu"``, perhaps with an index, as in ``"hsa:1"``. The
        default is ``$HSASTREAM_DEVICE``, else an AMD GPU, else an NVIDIA one, else the CPU.
      queues: How many queues its streams share, from 1 to 64. The default is 16 on ``cuda`` and 8
        elsewhere, or fewer if the GPU runs fewer at once.
      grace: The seconds that cancelled work gets to finish when the device closes, or when it uses
        a tensor. After that it is logged as ``kernel_stuck``, and stopped where that can be done.
        It keeps its memory until it ends.
      check: Whether to look for bugs in kernels, such as overruns and races, and raise them as
        `KernelFault`. It is slow. The default is False, unless ``HSASTREAM_CHECK=1`` is set.

    Raises:
      DeviceUnavailable: if there is no such device, or it cannot be used.

    Example::

        async with hs.open_device() as device, device.open_stream() as stream:
            module = await device.compile(source)
            await stream.launch(module["step"], grid=1, block=64)
    """
    if queues is not None and not (isinstance(queues, int) and 1 <= queues <= MOST_QUEUES):
        raise ArgumentError(f"queues must be from 1 to {MOST_QUEUES}, not {queues!r}")
    if not isinstance(grace, int | float) or not grace >= 0:
        raise ArgumentError(f"grace must be a number of seconds, not {grace!r}")
    if check is None:
        check = switched_on("HSASTREAM_CHECK")
    elif not isinstance(check, bool):
        raise ArgumentError(f"check must be True or False, not {check!r}")
    async with running(name, queues, grace, check, future_of) as runtime:
        yield new_device(runtime, check=check)
