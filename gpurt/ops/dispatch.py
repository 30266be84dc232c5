"""Chooses an implementation for a problem."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, Self

from gpurt import settings
from gpurt.errors import UnsupportedError
from gpurt.ops import repeats
from gpurt.ops.example import Examples
from gpurt.ops.outputs import Output
from gpurt.ops.plans import Plan
from gpurt.ops.protocol import A, Implementation, P
from gpurt.runtime.streams import StreamLike

_CACHED_PLANS = 4096
_KEPT_PREFERENCES = 256


class Op(Generic[P, A]):
    """An operation. ``implementations`` are tried in order, and an alias names several of them.

    ``reservation(name, problem)`` may say why one that could serve should not run unless it is asked for.
    An op with a ``leader`` has no preference of its own, and follows that op's.
    """

    def __init__(
        self,
        name: str,
        describe: Callable[..., tuple[P, A]],
        implementations: Sequence[Implementation[P, A]],
        aliases: Mapping[str, tuple[str, ...]],
        examples: Examples,
        only_on_request: tuple[str, ...] = (),
        reservation: Callable[[str, P], str | None] = lambda name, problem: None,
        leader: Op[Any, Any] | None = None,
    ) -> None:
        self.reservation, self.leader = reservation, leader or self
        self.name, self.describe, self.examples = name, describe, examples
        self.implementations = {each.NAME: each for each in implementations}
        self.automatic = tuple(name for name in self.implementations if name not in only_on_request)
        self.choices = {name: (name,) for name in self.implementations} | dict(aliases)
        # The last one counts. Each is kept so that it can withdraw itself, whatever other threads have done.
        self.preferences: collections.deque[Preference] = collections.deque(maxlen=_KEPT_PREFERENCES)
        self.preferences_in_block: ContextVar[tuple[Preference, ...]] = ContextVar(f"gpurt_{name}", default=())
        self._variable = f"GPURT_{name.upper()}"
        self._raw_variable = self._variable.encode()
        self.choose = functools.lru_cache(maxsize=_CACHED_PLANS)(self._choose)

    def call(
        self, operands: dict[str, Any], options: dict[str, Any], out: Any, stream: StreamLike, impl: str | None
    ) -> Any:
        """Check, plan and run. The operands are the arguments that may be arrays."""
        options["impl"] = impl
        leader = self.leader
        may_prefer = (
            leader.preferences or leader.preferences_in_block.get() or leader._raw_variable in settings.VARIABLES
        )
        context = (self, impl or leader.preferred()) if may_prefer else self
        return repeats.call(self._call, context, operands, options, out, stream)

    def _call(
        self, operands: dict[str, Any], options: dict[str, Any], out: Any, stream: StreamLike
    ) -> tuple[Any, Output]:
        arguments = operands | options
        impl = arguments.pop("impl")
        problem, described = self.describe(**arguments)
        plan = self.plan(problem, impl)
        return plan._run(described, out, stream), plan._output

    def plan(self, problem: P, impl: str | None) -> Plan[P, A]:
        if impl is not None:
            return self.choose(problem, settings.one_of(impl, self.choices, f"{self.name}: impl"), True)
        return self.choose(problem, self.leader.preferred(), False)

    def preferred(self) -> str | None:
        stated = self.preferences_in_block.get() or (self.preferences and self.preferences.copy())
        if stated and stated[-1].impl:
            return stated[-1].impl
        variable = settings.read(self._variable)
        return variable and settings.one_of(variable, self.choices, self._variable)

    def _choose(self, problem: P, asked: str | None, strict: bool) -> Plan[P, A]:
        first = self.choices[asked] if asked else ()
        refusals = []
        for name in dict.fromkeys(first if strict else (*first, *self.automatic)):
            reservation = None if name in first else self.reservation(name, problem)
            if refusal := reservation or self.implementations[name].refusal(problem):  # it may load a library
                refusals.append(f"{name} {refusal}")
                continue
            if first and name not in first:
                reasons = "; ".join(refusals[: len(first)])
                settings.warn_once(f"{self.name}: running {name}, not the preferred {asked}: {reasons}")
            return Plan(self, problem, name, asked if name in first else None, strict)
        raise UnsupportedError(f"{self.name}: {'; '.join(refusals)}")


class Preference:
    """The result of ``gpurt.prefer``. Entering it narrows the preference to the block and thread."""

    def __init__(self, op: Op[Any, Any], impl: str | None) -> None:
        self._op = op = op.leader
        self.impl = None if impl is None else settings.one_of(impl, op.choices, f"{op.name}: impl")

    def _state(self) -> Self:
        """For the whole process, unless it is entered."""
        self._op.preferences.append(self)
        return self

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # it is not stated, or has been entered before
            self._op.preferences.remove(self)
        self._op.preferences_in_block.set((*self._op.preferences_in_block.get(), self))

    def __exit__(self, *exception: object) -> None:
        self._op.preferences_in_block.set(self._op.preferences_in_block.get()[:-1])
