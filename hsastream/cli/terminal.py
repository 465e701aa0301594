"""Where the commands print."""

from rich.console import Console

_UNLIMITED = 1 << 20


def console() -> Console:
    """Output that is piped is never cut or folded to a width."""
    width = None if Console().is_terminal else _UNLIMITED
    return Console(highlight=False, width=width)
