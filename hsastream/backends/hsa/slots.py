"""How many queues a GPU runs at once. The driver says so in sysfs, and ROCr does not pass it on."""

from contextlib import suppress
from pathlib import Path

from hsastream.backends.base import Backend
from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.libraries import hip_loaded

_NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
_HIP_QUEUES = 4  # the most that it makes for one priority, on any GPU
_RESERVED_SLOTS = 2  # for our queue of transfers, and the one on which ROCr loads code


def _nodes() -> list[dict[str, int]]:
    """A container may not read the nodes of the GPUs that it was not given."""
    nodes = []
    with suppress(OSError):
        for node in Path(_NODES).iterdir():
            with suppress(OSError, ValueError):
                lines = (node / "properties").read_text().splitlines()
                nodes.append({key: int(value) for key, value in map(str.split, lines)})
    return nodes


def queue_slots(gpu: Agent) -> int:
    """ROCr numbers only the nodes that it can use, so the PCI address finds ours."""
    place = gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN), gpu.number(Hsa.AMD_AGENT_INFO_BDFID)
    ours = (node for node in _nodes() if (node.get("domain", 0), node.get("location_id")) == place)
    return min(filter(None, (node.get("num_cp_queues") for node in ours)), default=_HIP_QUEUES)


def default_queues(gpu: Agent) -> int:
    """For streams. Beyond its slots, a GPU makes all its queues take turns."""
    spare = queue_slots(gpu) - _RESERVED_SLOTS
    if hip_loaded():
        spare -= min(_HIP_QUEUES, spare // 2)
    return max(1, min(Backend.default_queues, spare))
