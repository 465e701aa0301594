"""Calls of other libraries, as something to launch."""

from typing import Any, final

from hsastream.graphs.templates import Template
from hsastream.public import Public


@final
class External(Public[Template]):
    """A library call for `Stream.launch` or `Device.graph` to take, made by `Device.external`."""

    __slots__ = ()

    @property
    def writes(self) -> tuple[Any, ...]:
        """Its ``writes``."""
        return self._inner.contents

    def __repr__(self) -> str:
        return self._inner.description
