"""What AMD's three protocols share."""

from hsastream.native._hsa import ffi
from hsastream.rpc.requests import Print, Request

BATCH_BYTES = 256 << 10  # a batch ends with the packet or record that passes this
MOST_MESSAGE = 1 << 20

_REQUEST_BYTES = 128  # about what Python needs to hold one


def view(address: int, size: int) -> memoryview:
    return memoryview(ffi.buffer(ffi.cast("char *", address), size))


def lanes(mask: int, count: int = 64) -> list[int]:
    return [lane for lane in range(min(count, mask.bit_length())) if mask >> lane & 1]


class Batch:
    """The requests of one `take`."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes >= BATCH_BYTES

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self._bytes += _REQUEST_BYTES + (len(request.text) if isinstance(request, Print) else 0)
