"""The kernels of some loaded code: their names, and the types of their parameters."""

import re
from collections.abc import Mapping, Sequence

from hsastream.args.declaration import Declaration, recorded_types
from hsastream.args.parameters import make_parameters
from hsastream.backends.base import Entry
from hsastream.compiler.base import Image
from hsastream.compiler.demangle import demangle, spell_ahead, split_function
from hsastream.compiler.instances import find_instances, is_marker
from hsastream.compiler.names import Names
from hsastream.compiler.probe import abridge, read_probe
from hsastream.errors import ArgumentError, CompileError, LoadError


class Catalogue:
    def __init__(
        self,
        loaded: Sequence[Entry],
        image: Image,
        source: str,
        declared: Mapping[str, Declaration],
        instances: Sequence[str],
    ) -> None:
        """Blocking."""
        self.source, self.probes, self.declared = source, image.probes, declared
        self.fingerprint = image.fingerprint()
        # Those that the user wrote.
        self.entries = [entry for entry in loaded if not is_marker(entry.info.name)]
        symbols = [entry.info.name for entry in self.entries]
        # Kept, so that no look-up starts a process.
        probes = (abridge(probe)[0] for probe in image.probes.values())
        self._spellings = spell_ahead([*symbols, *image.probes, *probes])
        aliases = find_instances(instances, image.probes, symbols)
        if missing := [text for text in instances if text not in aliases]:
            raise CompileError(f"{missing[0]} is no kernel: instances= is for __global__ templates")
        self.names = Names([entry.info for entry in self.entries], aliases)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.unscoped(name) in self.names

    def find(self, name: str) -> Entry:
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a str, but got {name!r}")
        return self.entries[self.names.find(self.unscoped(name))]

    def unscoped(self, name: str) -> str:
        """Takes the source's namespaces off an `extern "C"` kernel, whose binary has none."""
        *scopes, last = name.removeprefix("::").split("::")
        if not scopes or name in self.names or not self.names.is_only_c(last):
            return name
        opened = " ".join(re.findall(r"\bnamespace\s+([\w\s:]+)\{", self.source))
        return last if set(scopes) <= set(re.findall(r"\w+", opened)) else name

    def variable_probe(self, name: str) -> str:
        """By a linker name or its demangled form. It is empty where the compiler could not tell."""
        found = (probe for symbol, probe in self.probes.items() if demangle(symbol) == name)
        return self.probes.get(name) or next(found, "")

    def declaration(self, entry: Entry) -> Declaration:
        """From Triton, the compiler's probe, or else what the binary records."""
        name = entry.info.name
        if name in self.declared:
            return self.declared[name]
        if types := read_probe(self.probes.get(name, "")):
            return Declaration(types)
        guess = Declaration(recorded_types(entry.info, split_function(name)[1]))
        try:
            make_parameters(entry, guess)
        except LoadError:  # an empty struct has no slot, say
            return Declaration()
        return guess
