"""Memory that kernels ask the host for."""

from collections.abc import Callable

from hsastream.errors import OutOfMemory


class Heap:
    """Frees only what it gave out. Called on the event loop until it is cleared."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self._blocks: set[int] = set()

    def allocate(self, size: int) -> int:
        """An address, or 0 as from `malloc`."""
        try:
            address = self._allocate(size or 1)
        except OutOfMemory:
            return 0
        self._blocks.add(address)
        return address

    def free(self, address: int) -> str | None:
        """Why the address cannot be freed, if it cannot."""
        if address in self._blocks:
            self._blocks.remove(address)
            self._free(address)
        elif address:
            return f"it freed {address:#x}, which was never allocated or was already freed"
        return None

    def clear(self) -> None:
        while self._blocks:
            self._free(self._blocks.pop())
