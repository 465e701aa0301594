"""The host's side of `native/core/mailbox.h`."""

import struct
from functools import partial

from hsastream.native._core import ffi, lib
from hsastream.rpc import printf
from hsastream.rpc.requests import Abort, Call, Print, Request

_STDERR, _CALL = 2, 3
_HEAD = struct.Struct("<HH4xQ")
_BATCH_WORDS = 8192  # the longest record


def mailbox_bytes() -> int:
    return int(lib.hs_mailbox_size())


def senders_bytes() -> int:
    return int(lib.hs_mailbox_senders_size())


class Mailbox:
    """Borrows `mailbox_bytes()` of host memory, and `senders_bytes()` of zeroed device memory."""

    def __init__(self, address: int, senders: int) -> None:
        self.address, self._senders = address, senders
        self._batch = ffi.new("uint64_t[]", _BATCH_WORDS)
        self.reset()

    def reset(self) -> None:
        """No kernel is using it, and the senders' memory is zero. Calls so far go unanswered."""
        lib.hs_mailbox_reset(self.address, self._senders)
        self._epoch: object = object()

    def close(self) -> None:
        self._epoch = None

    def take(self, *, salvage: bool = False) -> list[Request]:
        """With `salvage`, a fault has stopped the kernels, perhaps in the middle of a record."""
        count = lib.hs_mailbox_take(self.address, self._batch, _BATCH_WORDS, salvage)
        data, at = ffi.buffer(self._batch, 8 * count)[:], 0
        requests: list[Request] = []
        while at < len(data):
            words, kind, position = _HEAD.unpack_from(data, at)
            body, at = data[at + _HEAD.size : at + 8 * words], at + 8 * words
            if kind != _CALL:
                requests.append(Print(position, printf.render_message(body), kind == _STDERR))
                if words == _BATCH_WORDS:
                    requests.append(Abort(position, f"a printf was cut at {8 * words:,} bytes"))
            elif body:
                slot, opcode, *arguments = struct.unpack(f"<II{words - 3}q", body)
                answer = partial(self._answer, self._epoch, slot)
                requests.append(Call(position, opcode, tuple(arguments), answer))
        return requests

    def _answer(self, epoch: object, slot: int, value: int) -> None:
        if epoch is self._epoch:
            lib.hs_mailbox_answer(self.address, slot, value)
