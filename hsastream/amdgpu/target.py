"""AMD target IDs: what a code object was built for, and which devices run it."""

from dataclasses import dataclass, field
from typing import Self

TRIPLE = "amdgcn-amd-amdhsa-"

# The low byte of e_flags, from 0x20 on. A dash is a number that LLVM reserves.
_PROCESSOR_NAMES = """
    600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906
    908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a
    940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950
    1310 9-generic 10-1-generic 10-3-generic 11-generic 1152 - -
    1153 12-generic 1251 12-5-generic 1172 1170 1171 9-4-generic
"""
PROCESSORS = {
    number: f"gfx{name}"
    for number, name in enumerate(_PROCESSOR_NAMES.split(), 0x20)
    if name != "-"
}


def _processors(names: str) -> frozenset[str]:
    return frozenset(f"gfx{name}" for name in names.split())


# Every member has belonged to its family since generic version 1.
_FIRST_GENERIC_VERSION = 1
_FAMILIES = {
    "gfx9-generic": _processors("900 902 904 906 909 90c"),
    "gfx9-4-generic": _processors("940 941 942 950"),
    "gfx10-1-generic": _processors("1010 1011 1012 1013"),
    "gfx10-3-generic": _processors("1030 1031 1032 1033 1034 1035 1036"),
    "gfx11-generic": _processors("1100 1101 1102 1103 1150 1151 1152 1153"),
    "gfx12-generic": _processors("1200 1201"),
    "gfx12-5-generic": _processors("1250 1251"),
}

# Among the processors for which compilers wrote version 3.
_HAVE_SRAMECC = _processors("906 908 90a 940 941 942")
_HAVE_XNACK = _HAVE_SRAMECC | _processors("801 810 900 902 904 909 90c 1010 1011 1012 1013")


@dataclass(frozen=True)
class Target:
    """A processor and its features. None means either setting, or that it has no such feature."""

    processor: str
    sramecc: bool | None = None
    xnack: bool | None = None
    # Only the header of generic code has one; a target ID does not spell it.
    generic_version: int | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """From a target ID such as `gfx90a:xnack-`, with or without a triple in front."""
        name, *features = text.split(":")
        settings = {feature[:-1]: feature.endswith("+") for feature in features}
        return cls(
            name[max(name.rfind("gfx"), 0) :], settings.get("sramecc"), settings.get("xnack")
        )

    @classmethod
    def from_flags(cls, flags: int, version: int, declared: str | None = None) -> Self:
        """From `e_flags`, as ROCr does. `declared` only names a processor newer than our table."""
        number = flags & 0xFF
        name = PROCESSORS.get(number) or cls.parse(declared or f"gfx<{number:#x}>").processor
        if version == 3:
            # One bit each, so version 3 cannot say "either".
            sramecc = bool(flags & 0x200) or (False if name in _HAVE_SRAMECC else None)
            xnack = bool(flags & 0x100) or (False if name in _HAVE_XNACK else None)
            return cls(name, sramecc, xnack)
        settings = (None, None, False, True)
        generic_version = (flags >> 24 if version >= 6 else 0) if cls(name).generic else None
        return cls(name, settings[flags >> 10 & 3], settings[flags >> 8 & 3], generic_version)

    def __str__(self) -> str:
        settings = {"sramecc": self.sramecc, "xnack": self.xnack}
        features = (f":{name}{'-+'[on]}" for name, on in settings.items() if on is not None)
        return self.processor + "".join(features)

    @property
    def full_id(self) -> str:
        return f"{TRIPLE}-{self}"

    @property
    def generic(self) -> bool:
        return self.processor.endswith("-generic")

    @property
    def outdated(self) -> bool:
        """Whether this is generic code of a version that no processor runs."""
        return self.generic_version is not None and self.generic_version < _FIRST_GENERIC_VERSION

    def runs_on(self, device: "Target") -> bool:
        family = _FAMILIES.get(self.processor, frozenset())
        return (
            (self.processor == device.processor or device.processor in family)
            and not self.outdated
            and self.sramecc in (None, device.sramecc)
            and self.xnack in (None, device.xnack)
        )
