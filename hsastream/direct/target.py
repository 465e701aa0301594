"""What the direct call asks of the host and of a GPU alike."""

from abc import ABC, abstractmethod
from typing import Any

from hsastream.args.catalogue import Catalogue
from hsastream.args.declaration import Declaration
from hsastream.args.signature import Signature
from hsastream.backends.base import Entry, Program
from hsastream.compiler.base import Image
from hsastream.compiler.unit import Unit


class Target(ABC):
    """Where a direct call runs. Any thread may call any method."""

    launcher = 0  # the address of an `hs_launcher`, if C may launch with no help from `call`
    usable = True  # once it is not, another takes its place, and runs the code that it loaded

    @abstractmethod
    def load(self, unit: Unit) -> tuple[Program, Image]:
        """Compiles and loads. The code is never unloaded."""

    @abstractmethod
    def table(
        self, program: Program, catalogue: Catalogue, entry: Entry, declaration: Declaration
    ) -> Signature:
        """Raises `LoadError`."""

    @abstractmethod
    def call(
        self, table: Signature, args: tuple[Any, ...], grid: Any, block: Any, shared: Any
    ) -> bool:
        """False if it did nothing, as it is no longer `usable`."""
