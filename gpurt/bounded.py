"""A cache that is read as fast as a dict, for paths where ``functools.lru_cache`` does not fit."""

from __future__ import annotations

import contextlib
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """Setting an item drops the oldest, once there are ``most``."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __setitem__(self, key: K, value: V) -> None:
        while len(self) >= self._most and key not in self:
            with contextlib.suppress(KeyError, RuntimeError, StopIteration):  # another thread was dropping it too
                del self[next(iter(self))]
        super().__setitem__(key, value)
