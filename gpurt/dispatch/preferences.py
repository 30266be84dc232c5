"""Which implementation a user would rather have: for a block, for the process, or in the environment."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection
from contextvars import ContextVar

from gpurt import settings

_KEPT_PREFERENCES = 256


class Preferences:
    """One op's preferences. The last one counts, and each is kept so that it can withdraw itself in any thread."""

    def __init__(self, op: str, choices: Collection[str]) -> None:
        self._op, self._choices = op, choices
        self._variable = f"GPURT_{op.upper()}".encode()
        self.stated: collections.deque[Preference] = collections.deque(maxlen=_KEPT_PREFERENCES)
        self.in_block: ContextVar[tuple[Preference, ...]] = ContextVar(f"gpurt_{op}", default=())

    def state(self, impl: str | None) -> Preference:
        """Add a preference. It holds for the whole process, unless it is used in a ``with`` statement."""
        preference = Preference(self, None if impl is None else self.checked(impl))
        self.stated.append(preference)
        return preference

    def checked(self, impl: str) -> str:
        return settings.one_of(impl, self._choices, f"{self._op}: impl")

    def unchecked(self) -> str | bytes | None:
        """The name that the program has stated, or else the variable's raw value. Every call's key includes it."""
        stated = self.in_block.get() or (self.stated and self.stated.copy())
        return (stated and stated[-1].impl) or settings.VARIABLES.get(self._variable)

    def current(self) -> str | None:
        if not isinstance(found := self.unchecked(), bytes):
            return found
        value = settings.read(variable := self._variable.decode())
        return value and settings.one_of(value, self._choices, variable)


class Preference:
    """The result of ``gpurt.prefer``. Entering it narrows the preference to the block and thread."""

    def __init__(self, among: Preferences, impl: str | None) -> None:
        self._among, self.impl = among, impl

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # It has been entered before.
            self._among.stated.remove(self)
        self._among.in_block.set((*self._among.in_block.get(), self))

    def __exit__(self, *exception: object) -> None:
        self._among.in_block.set(self._among.in_block.get()[:-1])
