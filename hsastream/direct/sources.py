"""The sources that `jit` has been given, each compiled once for each device that calls it."""

import hashlib
import json
import os
import threading
from dataclasses import replace
from typing import Any

from hsastream.args.catalogue import Catalogue
from hsastream.args.geometry import Size, cluster_of
from hsastream.args.signature import Signature
from hsastream.backends.base import Program
from hsastream.compiler.unit import Unit
from hsastream.direct.gpu import Gpu
from hsastream.direct.host import Host
from hsastream.direct.places import HOST, place_of
from hsastream.direct.target import Target
from hsastream.errors import ArgumentError
from hsastream.interop.libraries import Place
from hsastream.switches import switched_on

_HOW = " launched as "
_Where = tuple[Place, bool]  # with whether it checks

_targets: dict[_Where, Target] = {}
_bare_gpus: dict[_Where, Gpu] = {}
_inherited: list[Target] = []  # whose threads stayed in the parent, so they cannot be released
_locks: dict[object, threading.RLock] = {}
_by_unit: dict[Unit, "Source"] = {}
by_token: dict[str, "Source"] = {}


def _start_afresh_in_child() -> None:
    _locks.clear()
    _inherited.extend([*_targets.values(), *_bare_gpus.values()])
    _targets.clear()
    _bare_gpus.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)


def _lock(subject: object) -> threading.RLock:
    return _locks.setdefault(subject, threading.RLock())


def _target(where: _Where) -> Target:
    if (target := _targets.get(where)) is not None and target.usable:
        return target
    with _lock(where):
        if (target := _targets.get(where)) is None or not target.usable:
            place, check = where
            target = _targets[where] = Host(check) if place == HOST else Gpu(place, check)
        return target


def bare_gpu(place: Place) -> Gpu:
    """One that takes tensors as Triton does."""
    where = place, switched_on("HSASTREAM_CHECK")
    with _lock(where):
        if where not in _bare_gpus:
            _bare_gpus[where] = Gpu(*where, bare=True)
        return _bare_gpus[where]


class Source:
    """It lasts as long as the process, since a captured or compiled graph may use its code."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.token = hashlib.sha256(ascii(unit).encode()).hexdigest()[:32]  # in any process
        self._loaded: dict[_Where, tuple[Program, Catalogue]] = {}
        self._functions: dict[str, Function] = {}

    def function(self, key: str) -> "Function":
        return self._functions.get(key) or self._functions.setdefault(key, Function(self, key))

    def load(self, where: _Where, target: Target) -> tuple[Program, Catalogue]:
        with _lock(self):
            if where not in self._loaded:
                unit = self.unit
                program, image = target.load(unit)
                catalogue = Catalogue(program.entries, image, unit.source, {}, unit.instances)
                self._loaded[where] = program, catalogue
            return self._loaded[where]


def source_of(unit: Unit) -> Source:
    if (source := _by_unit.get(unit)) is None:
        source = Source(unit)
        source = _by_unit[unit] = by_token.setdefault(source.token, source)
    return source


def key_of(name: str, cooperative: bool | None, cluster: Size | None) -> str:
    """A kernel and how it is launched, as text that a compiled graph can hold."""
    if not isinstance(name, str) or not isinstance(cooperative, bool | None):
        raise ArgumentError(f"expected a str and a bool, not {name=!r} and {cooperative=!r}")
    how = [cooperative, cluster_of(cluster)]
    return name if how == [None, None] else name + _HOW + json.dumps(how)


class Function:
    """One kernel of a source, on every device."""

    def __init__(self, source: Source, key: str) -> None:
        self.source, self.key = source, key
        self.name, _, how = key.partition(_HOW)
        self._how: list[Any] = json.loads(how) if how else [None, None]
        self.subject: Any = self  # what users know it by
        # The table of the latest call and its launcher. As one value, no thread sees a mix.
        self.latest: tuple[Signature, int] | None = None
        self._tables: dict[Target, Signature] = {}

    def table(self, place: Place) -> tuple[Target, Signature]:
        target = _target(where := (place, switched_on("HSASTREAM_CHECK")))
        if (table := self._tables.get(target)) is None:
            program, catalogue = self.source.load(where, target)
            cooperative, cluster = self._how
            declaration = replace(
                catalogue.declaration(entry := catalogue.find(self.name)),
                cooperative=cooperative,
                cluster=cluster,
            )
            table = target.table(program, catalogue, entry, declaration)
            self._tables[target] = table
        table.subject = self.subject
        return target, table

    def call(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any) -> None:
        """The way for any device. A GPU's next call can go by `latest`."""
        place = place_of(args, self.name)
        while True:
            target, table = self.table(place)
            self.latest = (table, target.launcher) if target.launcher else None
            if target.call(table, args, grid, block, shared):
                return
