"""structlog events. Until the application configures structlog, they go to the standard library's
`hsastream` logger, where only warnings show by default."""

import logging
from typing import Any

import structlog

_STANDARD = logging.getLogger("hsastream")
_UNCONFIGURED = structlog.wrap_logger(
    _STANDARD,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.processors.LogfmtRenderer(key_order=["event"]),
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def logger() -> Any:
    return structlog.get_logger("hsastream") if structlog.is_configured() else _UNCONFIGURED


def debugging() -> bool:
    """Whether a debug event could be shown. Asking costs a tenth of dropping one."""
    return structlog.is_configured() or _STANDARD.isEnabledFor(logging.DEBUG)
