"""The names by which a binary's kernels are listed and found."""

import bisect
import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hsastream.abi.info import KernelInfo
from hsastream.compiler.demangle import demangle, split_function
from hsastream.errors import LoadError

_OPENMP_REGION = re.compile(r"__omp_offloading_[0-9a-f]+_[0-9a-f]+_(.+)(_l\d+)")
_ANONYMOUS = "(anonymous namespace)::"
_MOST_SHOWN = 10
# Comparing a mistaken name with all of a library's would take minutes.
_MOST_COMPARED, _COMPARED_CHARACTERS = 1 << 8, 1 << 13


def _squeeze(name: str) -> str:
    return "".join(name.removeprefix("void ").removeprefix("::").split())


def _spellings(kernel: KernelInfo) -> list[str]:
    """The plain, demangled and linker names, and then those that are never listed."""
    name = kernel.name
    plain = split_function(name)[0]
    spellings = [plain, demangle(name).removeprefix("void "), name, kernel.symbol]
    if _ANONYMOUS in plain:
        spellings += [spelling.replace(_ANONYMOUS, "") for spelling in spellings[:2]]
    if region := _OPENMP_REGION.fullmatch(name):
        spellings += (split_function(region[1])[0], region[1] + region[2])
    return spellings


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_SHOWN
    return ", ".join(map(repr, names[:_MOST_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


class Names:
    """Maps names to positions in a list of kernels. Building it takes time, but a look-up does not.

    Each kernel is listed under the simplest name that means it alone. Kernels that share even
    their linker name are numbered in the file's order, as `scan#1` and `scan#2`. `aliases` maps
    further names to linker names.
    """

    def __init__(self, kernels: Iterable[KernelInfo], aliases: Mapping[str, str] = {}) -> None:
        spellings = [_spellings(kernel) for kernel in kernels]
        self._linker_names = [each[2] for each in spellings]
        self._matches: defaultdict[str, list[int]] = defaultdict(list)
        for position, each in enumerate(spellings):
            for key in {_squeeze(spelling) for spelling in set(each)}:
                self._matches[key].append(position)
        self._listed: dict[str, int] = {}
        copies: defaultdict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(self._linker_names):
            copies[name].append(position)
        # A C function's only name is also the plain name of its C++ overloads.
        self._exact = {name: found[0] for name, found in copies.items() if len(found) == 1}
        numbers = Counter[str]()
        for position, each in enumerate(spellings):
            count = len(copies[each[2]])
            name = next((s for s in each[:2] if len(self._matches[_squeeze(s)]) == count), each[2])
            if count > 1:
                name = self._number(position, name, each, numbers)
            self._listed[name] = position
        for alias, linker_name in aliases.items():
            self._matches.setdefault(_squeeze(alias), copies[linker_name])
        self._sorted = sorted(self._listed)

    def _number(self, position: int, name: str, spellings: list[str], last: Counter[str]) -> str:
        """Gives one of several copies its number, which may follow any of its spellings."""
        linker_name = self._linker_names[position]
        last[linker_name] += 1
        while _squeeze(f"{name}#{last[linker_name]}") in self._matches:
            last[linker_name] += 1  # assembly can give a kernel any name
        suffix = f"#{last[linker_name]}"
        self._exact[name + suffix] = position
        for key in {_squeeze(spelling + suffix) for spelling in spellings}:
            self._matches[key].append(position)
        return name + suffix

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _squeeze(name) in self._matches

    def is_only_c(self, name: str) -> bool:
        """Whether an `extern "C"` kernel has this name, and no C++ kernel in any namespace does."""
        mangled = f"{len(name)}{name}"
        return name in self._exact and not any(mangled in each for each in self._linker_names)

    def find(self, name: str) -> int:
        """Raises a `LoadError` that offers other names, unless this one means a single kernel."""
        if name in self._exact:
            return self._exact[name]
        found = self._matches.get(_squeeze(name), [])
        if len(found) == 1:
            return found[0]
        if not found:
            near = ", ".join(self._near(name)) or "none"
            hint = f"; a template must be instantiated, as by instances=[{name!r}]"
            hint = hint if "<" in name else ""
            raise LoadError(f"no kernel is named {name!r}; there are: {near}{hint}")
        listed = list(self._listed)
        choices = _some([listed[position] for position in found])
        if len({self._linker_names[position] for position in found}) > 1:
            raise LoadError(f"{name!r} is overloaded: choose one of {choices}")
        raise LoadError(
            f"{len(found)} translation units each define their own kernel named {name!r}: "
            f"choose one of {choices}"
        )

    def _near(self, name: str) -> list[str]:
        """Those that are most like it, of the names that contain it or that sort beside it."""
        names, place = self._sorted, bisect.bisect(self._sorted, name)
        containing = list(itertools.islice((each for each in names if name in each), _MOST_SHOWN))
        window = range(max(place - _MOST_COMPARED, 0), min(place + _MOST_COMPARED, len(names)))
        beside = [names[at] for at in sorted(window, key=lambda at: abs(at + 0.5 - place))]
        candidates = list(dict.fromkeys(containing + beside))
        totals = list(itertools.accumulate(map(len, candidates)))
        compared = candidates[: bisect.bisect(totals, _COMPARED_CHARACTERS)]
        close = difflib.get_close_matches(name, compared, 5, 0.5)
        return close or containing or sorted(beside[:_MOST_SHOWN])
