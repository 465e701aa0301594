"""The base of the classes that users hold."""

from typing import TypeVar

from hsastream.native._launch import Handle

Inner = TypeVar("Inner")


class Public(Handle[Inner]):
    """Final, and with no constructor: `wrap` makes one, and `unwrap` gives what it stands for."""

    __slots__ = ("__weakref__",)

    def __init_subclass__(cls) -> None:
        if cls.__base__ is not Public:
            raise TypeError(f"{cls.__mro__[1].__name__} does not support subclassing")
        cls.__module__ = "hsastream"
