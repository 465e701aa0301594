"""The headers that kernels can include on every backend."""

from pathlib import Path

COMMON = Path(__file__).parent / "include"


def read_headers(folder: Path = COMMON) -> dict[str, str]:
    """The text of each file below the folder, by the name that `#include` gives it."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_text(encoding="utf-8") for path in paths}
