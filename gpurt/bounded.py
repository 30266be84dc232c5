"""A cache that is read as fast as a dict, for paths where ``functools.lru_cache`` does not fit."""

import collections
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """Setting an item drops the oldest, once there are ``most``. Any thread may use it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._order: collections.deque[K] = collections.deque()

    def __setitem__(self, key: K, value: V) -> None:
        before = len(self)
        dict.__setitem__(self, key, value)
        if len(self) != before:
            self._order.append(key)
        try:
            while len(self) > self._most:
                self.pop(self._order.popleft(), None)
        except IndexError:  # Threads have raced, and some items are not in the queue.
            self.clear()

    def clear(self) -> None:
        self._order.clear()
        super().clear()
