"""Environment variables and the log."""

import functools
import logging
import os
from collections.abc import Collection

from gpurt import private

_LOG_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "1": logging.INFO,
    "0": logging.ERROR,
}
VARIABLES = private.environment()


def read(variable: str) -> str | None:
    """The variable's value without letter case or outer spaces, or None if it is unset or blank."""
    if variable.encode() not in VARIABLES:
        return None
    return os.environ.get(variable, "").strip().lower() or None


def one_of(value: str, good: Collection[str], what: str) -> str:
    """``value`` without letter case or outer spaces. ``what`` names it if it is not a good one."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}; use one of {', '.join(good)}")
    cleaned = value.strip().lower()
    if cleaned not in good:
        raise ValueError(f"{what} is {value!r}; use one of {', '.join(good)}")
    return cleaned


@functools.cache
def log() -> logging.Logger:
    """The ``gpurt`` logger. ``GPURT_LOG`` sets its level and sends it to standard error."""
    logger = logging.getLogger("gpurt")
    if level := read("GPURT_LOG"):
        logger.setLevel(_LOG_LEVELS[one_of(level, _LOG_LEVELS, "GPURT_LOG")])
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("gpurt: %(message)s"))
        logger.addHandler(handler)
    return logger


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log().warning(message)
