"""How many queues a GPU runs at once. The driver says so in sysfs, and ROCr does not pass it on."""

from hsastream.backends.base import Backend
from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.libraries import hip_loaded
from hsastream.backends.hsa.topology import nodes_of

_HIP_QUEUES = 4  # the most that it makes for one priority, on any GPU
_RESERVED_SLOTS = 2  # for our queue of transfers, and the one on which ROCr loads code


def queue_slots(gpu: Agent) -> int:
    slots = (node.get("num_cp_queues") for node in nodes_of(gpu))
    return min(filter(None, slots), default=_HIP_QUEUES)


def default_queues(gpu: Agent) -> int:
    """For streams. Beyond its slots, a GPU makes all its queues take turns."""
    spare = queue_slots(gpu) - _RESERVED_SLOTS
    if hip_loaded():
        spare -= min(_HIP_QUEUES, spare // 2)
    return max(1, min(Backend.default_queues, spare))
