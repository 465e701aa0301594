"""Reads the file that `hsastream bench` is given. Each complaint names the line at fault."""

import ast
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hsastream import ArgumentError
from hsastream.bench.callbacks import Callback
from hsastream.bench.sampling import check_seconds, check_settings
from hsastream.bench.space import check_axes


def _complaint(path: Path, line: int | None, message: str) -> ArgumentError:
    return ArgumentError(f"{path}{f':{line}' if line else ''}: {message}")


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except SyntaxError as error:
        raise _complaint(path, error.lineno, f"{type(error).__name__}: {error.msg}") from None
    except ValueError as error:  # for a null byte, before Python 3.11.4
        raise _complaint(path, None, str(error)) from None


def _run(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.resolve().parent))  # as when Python runs a script
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise _complaint(path, line, f"{type(error).__name__}: {error}") from None


def _line_of(tree: ast.Module, name: str) -> int | None:
    """That of the last statement at the top level which binds the name."""

    def binds(node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node.name == name
        if isinstance(node, ast.alias):
            return (node.asname or node.name) == name
        if isinstance(node, ast.Name):
            return node.id == name and isinstance(node.ctx, ast.Store)
        return any(map(binds, ast.iter_child_nodes(node)))

    return next((node.lineno for node in reversed(tree.body) if binds(node)), None)


def _settings(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"`settings` must be a dict, not {type(value).__name__}")
    check_seconds("timeout", value.get("timeout", 0))
    check_settings({key: value[key] for key in value if key not in ("name", "timeout")})
    return dict(value)


def read(path: Path) -> dict[str, Any]:
    """The keyword arguments for `sweep`."""
    tree, names = _parse(path), _run(path)

    @contextmanager
    def blaming(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an axis may be a generator, and so raise anything
            kind = "" if isinstance(error, ArgumentError) else f"{type(error).__name__}: "
            raise _complaint(path, _line_of(tree, name), f"{kind}{error}") from None

    if missing := [f"`{name}`" for name in ("case", "axes") if name not in names]:
        raise ArgumentError(
            f"{path} must define `case` and `axes`, and may define `where`, `check` and "
            f"`settings`: it lacks {' and '.join(missing)}"
        )
    with blaming("settings"):
        options = _settings(names.get("settings", {}))
    with blaming("case"):
        options["case"] = Callback("case", names["case"]).function
    with blaming("axes"):
        options["axes"] = check_axes(names["axes"])
    for name in ("where", "check"):
        if names.get(name) is not None:
            with blaming(name):
                options[name] = Callback(name, names[name]).function
    return options
