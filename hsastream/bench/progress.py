"""The progress bar of a sweep."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console

Show = Callable[[str, float], object]  # takes a stage, and how many rows have been through it
STAGES = COMPILING, CHECKING, TIMING = "compiling", "checking", "timing"


def unseen(stage: str, done: float) -> None:
    pass


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Show]:
    """On standard error, if that is a terminal. No thread redraws it, to disturb the launches."""
    from rich.progress import Progress  # slow to import, and `tune` does without

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        tasks = {stage: bar.add_task(stage, total=total) for stage in STAGES}
        yield lambda stage, done: bar.update(tasks[stage], completed=done, refresh=True)
