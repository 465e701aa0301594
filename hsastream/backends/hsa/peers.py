"""Lets other GPUs reach a GPU's memory."""

import threading

from hsastream.backends.hsa.agent import Agent
from hsastream.backends.hsa.runtime import HsaError


class Guests:
    """The GPUs that may reach each allocation. Any thread may call it."""

    def __init__(self, gpu: Agent, pool: int) -> None:
        self.gpu, self._pool = gpu, pool
        self._lock = threading.Lock()
        self._handles: dict[int, set[int]] = {}

    def can_admit(self, guest: Agent) -> bool:
        return guest.can_reach(self._pool)

    def admit(self, guest: Agent, address: int) -> bool:
        """Blocking. ROCr shuts out whoever a call leaves out, so each names the earlier guests."""
        rocr = self.gpu.rocr
        with self._lock:
            handles = self._handles.get(address, {self.gpu.handle}) | {guest.handle}
            try:
                agents = len(handles), list(handles)
                rocr.call("hsa_amd_agents_allow_access", *agents, rocr.ffi.NULL, address)
            except HsaError:
                return False
            self._handles[address] = handles
        return True

    def forget(self, address: int) -> None:
        """The allocation is about to be freed."""
        self._handles.pop(address, None)
