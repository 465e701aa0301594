"""NVRTC refuses a file with a byte order mark, so it is shown a tree in which none has one.

The tree is made of links to the real one, so each `#include` is looked up as it would be there.
A file that is reached some other way keeps its mark, and is refused.
"""

import contextlib
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from pathlib import Path


def mirror(root: Path, files: Mapping[Path, bytes]) -> None:
    """*Blocking.* Makes `root` look like `/`, but with copies of these files."""
    folders = {folder for path in files for folder in path.parents}
    for path, data in files.items():
        (copy := Path(f"{root}{path}")).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data.removeprefix(BOM_UTF8))
    for folder in folders:
        with contextlib.suppress(PermissionError):
            for path in set(folder.iterdir()) - folders - files.keys():
                Path(f"{root}{path}").symlink_to(path)


def moved(root: Path, text: str, files: Mapping[Path, bytes]) -> str:
    """Source that is in no folder, with its includes of these files led into the tree."""

    def move(found: re.Match[str]) -> str:
        path = Path(found[1]).parent.resolve() / Path(found[1]).name
        return f'#include "{root}{path}"' if path in files else found[0]

    return re.sub(r'#include "([^"\n]+)"', move, text)
