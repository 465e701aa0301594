"""Finds the code objects in a file, and chooses those that a device runs.

A file is a code object, an offload bundle, or a host library or program whose `.hip_fatbin` section
has a bundle for each translation unit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hsastream.abi import elf
from hsastream.abi.binaries import as_bytes
from hsastream.amdgpu import bundles, code_object
from hsastream.amdgpu.code_object import CodeObject
from hsastream.amdgpu.target import PROCESSORS, Target
from hsastream.errors import LoadError

SECTION = ".hip_fatbin"

_LISTED_TARGETS = 32


class _Candidate(NamedTuple):
    target: Target
    code: memoryview
    refusal: LoadError | None = None  # if its header alone shows that it cannot be loaded


def select(binary: bytes, targets: Sequence[Target]) -> list[bytes]:
    """The code objects to load, one for each translation unit, or `LoadError`.

    `targets` are the device's ISAs, the most specific first. Of the entries that are not chosen,
    only the ELF header is read.
    """
    with elf.reading():
        return [_choose(unit, targets) for unit in _units(binary)]


def code_objects(binary: bytes) -> Iterator[CodeObject]:
    """Every code object of the file, in the file's order."""
    with elf.reading():
        for unit in _units(binary):
            for candidate in unit:
                try:
                    yield code_object.parse(as_bytes(candidate.code))
                except LoadError as error:
                    raise LoadError(f"the code for {candidate.target}: {error}") from error


def read_bundles(binary: bytes) -> Iterator[bundles.Bundle]:
    """The bundles of a bundle file or a host file. Call it inside `elf.reading`."""
    if binary.startswith((bundles.PLAIN, bundles.COMPRESSED)):
        return bundles.read([memoryview(binary)])
    if not binary.startswith(elf.MAGIC):
        raise LoadError(
            "expected an AMDGPU code object (an ELF file), an offload bundle or a HIP library, but "
            f"these {len(binary)} bytes begin with {binary[:24]!r}. Build one with hipcc --genco."
        )
    host = elf.Elf(binary)
    if not (sections := host.named(SECTION)):
        raise LoadError(
            f"expected AMDGPU code, but this ELF file is for {host.header['e_machine']} and has no "
            f"{SECTION} section. Build it with hipcc --offload-arch=<your device>."
        )
    return bundles.read(sections)


def _units(binary: bytes) -> Iterator[list[_Candidate]]:
    """The alternatives for each translation unit that has AMDGPU code."""
    if code_object.is_amdgpu(binary):
        yield [_plain(binary)]
        return
    found = False
    others: list[str] = []
    for bundle in read_bundles(binary):
        others = [entry.id for entry in bundle.entries[:_LISTED_TARGETS]]
        # The rest are the host's, SPIR-V or another vendor's.
        entries = [entry for entry in bundle.entries if entry.data and "-gfx" in entry.id]
        if entries:
            found = True
            yield [_bundled(entry) for entry in entries]
    if not found:
        raise LoadError(
            f"expected a bundle with AMDGPU machine code, but its entries are {others}. "
            "Rebuild it with --offload-arch=<your device>."
        )


def _plain(binary: bytes) -> _Candidate:
    version, flags = code_object.identify(binary)
    known = flags & 0xFF in PROCESSORS
    target = Target.from_flags(flags, version) if known else code_object.parse(binary).target
    return _Candidate(target, memoryview(binary))


def _bundled(entry: bundles.Entry) -> _Candidate:
    try:
        version, flags = code_object.identify(entry.data)
    except LoadError as error:
        return _Candidate(Target.parse(entry.id), entry.data, error)
    return _Candidate(Target.from_flags(flags, version, entry.id), entry.data)


def _preference(candidate: _Candidate) -> tuple[int, ...]:
    """Lowest for the code that was built most nearly for a device that runs it."""
    target = candidate.target
    unset = (target.sramecc, target.xnack).count(None)
    return candidate.refusal is not None, target.generic, unset, -(target.generic_version or 0)


def _choose(unit: list[_Candidate], targets: Sequence[Target]) -> bytes:
    fitting = [each for device in targets for each in unit if each.target.runs_on(device)]
    device = targets[0]
    if not fitting:
        names = list(dict.fromkeys(_describe(each.target) for each in unit))
        raise LoadError(
            f"the file has code for {', '.join(names[:_LISTED_TARGETS])}, but the device is "
            f"{device}. Rebuild it with --offload-arch={device}."
        )
    best = min(fitting, key=_preference)
    code = as_bytes(best.code)
    try:
        with elf.reading():
            code_object.identify(code)
            elf.Elf(code)
    except LoadError as error:
        raise LoadError(
            f"the code for {best.target} cannot be loaded: {error} "
            f"The device is {device}, for which the flag is --offload-arch={device}."
        ) from error
    return code


def _describe(target: Target) -> str:
    if target.outdated:
        return f"{target} (generic version {target.generic_version}, which no device runs)"
    return str(target)
