"""A sweep's functions and parameters, as they travel to the workers."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import cloudpickle

from hsastream import ArgumentError
from hsastream.bench.rows import Job, Row
from hsastream.public import Public


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Public) and "__reduce__" not in vars(type(value)):
            raise TypeError(
                f"they use a {type(value).__name__} of this process. Make it in `case`, from the "
                "`device` that `case` is given"
            )
        return super().reducer_override(value)


@dataclass(frozen=True)
class Parcel:
    pickled: bytes
    folder: Path
    import_paths: list[str]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Parcel":
        try:
            _Pickler(file := io.BytesIO()).dump((rows[0].job, [row.params for row in rows]))
        except Exception as error:
            raise ArgumentError(
                f"`case`, `check` and the axes cannot be sent to the workers: {error}"
            ) from error
        installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)  # each node has its own
        paths = [str(Path(path).absolute()) for path in sys.path]
        own = [path for path in paths if not path.startswith(installed)]
        return cls(file.getvalue(), Path.cwd(), own)

    def open(self) -> tuple[Job, list[dict[str, Any]]]:
        """Files and modules are then found as on the driver, if this node has them."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.import_paths, *sys.path])
        contents: tuple[Job, list[dict[str, Any]]] = pickle.loads(self.pickled)
        return contents
