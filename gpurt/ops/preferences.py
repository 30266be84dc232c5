"""Which implementation a user would rather have: for a block, for the process, or in the environment."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection
from contextvars import ContextVar
from typing import Self

from gpurt import settings

_KEPT_PREFERENCES = 256


class Preferences:
    """One op's. The last one counts, and each is kept so that it can withdraw itself, whatever other threads do."""

    def __init__(self, op: str, choices: Collection[str]) -> None:
        self.op, self.choices = op, choices
        self.stated: collections.deque[Preference] = collections.deque(maxlen=_KEPT_PREFERENCES)
        self.in_block: ContextVar[tuple[Preference, ...]] = ContextVar(f"gpurt_{op}", default=())
        self.variable = f"GPURT_{op.upper()}".encode()

    def current(self) -> str | None:
        stated = self.in_block.get() or self.stated.copy()
        if stated and stated[-1]._impl:
            return stated[-1]._impl
        value = settings.read(variable := self.variable.decode())
        return value and settings.one_of(value, self.choices, variable)


class Preference:
    """The result of ``gpurt.prefer``. Entering it narrows the preference to the block and thread."""

    def __init__(self, among: Preferences, impl: str | None) -> None:
        self._among = among
        self._impl = None if impl is None else settings.one_of(impl, among.choices, f"{among.op}: impl")

    def _state(self) -> Self:
        """For the whole process, unless it is entered."""
        self._among.stated.append(self)
        return self

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # it is not stated, or has been entered before
            self._among.stated.remove(self)
        self._among.in_block.set((*self._among.in_block.get(), self))

    def __exit__(self, *exception: object) -> None:
        self._among.in_block.set(self._among.in_block.get()[:-1])
