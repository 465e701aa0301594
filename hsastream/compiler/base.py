"""What a backend's compiler supplies."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Image:
    """Loadable code. `probes` has what the probe made of each kernel's and variable's type."""

    code: bytes
    probes: Mapping[str, str] = field(default_factory=dict)
    includes: Sequence[str] = field(default=(), compare=False)  # if the compiler lists the files
    log: str = field(default="", compare=False)  # its warnings
    inputs: str = field(default="", compare=False)  # a hash of all that made it, if that is known

    def fingerprint(self) -> str:
        """*Blocking.* A compiler may give other bytes for the same inputs, so those come first."""
        return self.inputs or hashlib.sha256(self.code).hexdigest()


class Compiler(ABC):
    is_nvidias = False  # so that source in either language sees CUDA's macros

    @property
    @abstractmethod
    def identity(self) -> str:
        """*Blocking.* Changes with all that shapes the output: compiler, target, our headers."""

    @abstractmethod
    def compile(self, source: str, options: Sequence[str]) -> Image:
        """*Blocking.* Raises `CompileError`, whose log gives the user's own line numbers."""
