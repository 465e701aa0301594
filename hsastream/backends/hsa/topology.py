"""What the driver says of a GPU in sysfs, and not every ROCr passes on."""

from contextlib import suppress
from pathlib import Path

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.declarations import Hsa
from hsastream.backends.hsa.runtime import HsaError
from hsastream.errors import DeviceUnavailable

_NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"


def _nodes() -> list[dict[str, int]]:
    """A container may not read the nodes of the GPUs that it was not given."""
    nodes = []
    with suppress(OSError):
        for node in Path(_NODES).iterdir():
            with suppress(OSError, ValueError):
                lines = (node / "properties").read_text().splitlines()
                lines.append(f"gpu_id {(node / 'gpu_id').read_text()}")
                nodes.append({key: int(value) for key, value in map(str.split, lines)})
    return nodes


def nodes_of(gpu: Agent) -> list[dict[str, int]]:
    """ROCr numbers only the nodes that it can use, so the PCI address finds ours."""
    place = gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN), gpu.number(Hsa.AMD_AGENT_INFO_BDFID)
    return [node for node in _nodes() if (node.get("domain", 0), node.get("location_id")) == place]


def driver_id(gpu: Agent) -> int:
    """The number by which the driver reports this GPU's faults."""
    with suppress(HsaError):  # ROCm 5.2 cannot say
        return gpu.number(Hsa.AMD_AGENT_INFO_DRIVER_UID)
    for node in nodes_of(gpu):
        if node["gpu_id"]:
            return node["gpu_id"]
    raise DeviceUnavailable(f"the driver does not list this GPU in {_NODES}")
