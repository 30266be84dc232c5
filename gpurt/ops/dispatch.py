"""Chooses an implementation for a problem."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

from gpurt import settings
from gpurt.errors import UnsupportedError
from gpurt.ops.example import Examples
from gpurt.ops.outputs import Output
from gpurt.ops.plans import Plan
from gpurt.ops.preferences import Preferences
from gpurt.ops.protocol import A, Implementation, P
from gpurt.ops.repeats import Repeatable, Values
from gpurt.runtime.streams import StreamLike

_CACHED_PLANS = 4096


class Op(Repeatable, Generic[P, A]):
    """An operation. ``implementations`` are tried in order, and an alias names several of them.

    ``arguments`` names what its front door passes to ``_call``: the arrays, and then the options.
    ``reservation(name, problem)`` may say why one that could serve should not run unless it is asked for.
    An op with a ``leader`` has no preference of its own, and follows that op's.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        describe: Callable[..., tuple[P, A]],
        implementations: Sequence[Implementation[P, A]],
        aliases: Mapping[str, tuple[str, ...]],
        examples: Examples,
        only_on_request: tuple[str, ...] = (),
        reservation: Callable[[str, P], str | None] = lambda name, problem: None,
        leader: Op[Any, Any] | None = None,
    ) -> None:
        self.reservation, self._arguments = reservation, arguments.split()
        self.name, self.describe, self.examples = name, describe, examples
        self.implementations = {each.NAME: each for each in implementations}
        self.automatic = tuple(name for name in self.implementations if name not in only_on_request)
        self.choices = {name: (name,) for name in self.implementations} | dict(aliases)
        self._preferences = leader._preferences if leader else Preferences(name, self.choices)
        self.choose = functools.lru_cache(maxsize=_CACHED_PLANS)(self._choose)

    def _call_thoroughly(self, arrays: Values, options: Values, stream: StreamLike) -> tuple[Any, Output]:
        arguments = dict(zip(self._arguments, (*arrays, *options), strict=True))
        out, impl = arguments.pop("out"), arguments.pop("impl")
        problem, described = self.describe(**arguments)
        plan = self.plan(problem, impl)
        return plan._run(described, out, stream), plan._output

    def plan(self, problem: P, impl: str | None) -> Plan[P, A]:
        if impl is not None:
            return self.choose(problem, settings.one_of(impl, self.choices, f"{self.name}: impl"), True)
        return self.choose(problem, self._preferences.current(), False)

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
