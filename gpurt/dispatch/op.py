"""Op: an operation's implementations, and how a call or a plan chooses among them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic

from gpurt import settings, symbols
from gpurt.dispatch import calls, tuning
from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.choices import Choice, Request
from gpurt.dispatch.examples import Examples
from gpurt.dispatch.plans import Plan, Terms
from gpurt.dispatch.preferences import Preferences
from gpurt.dispatch.protocol import A, Implementation, P
from gpurt.dispatch.scripts import Call, Work
from gpurt.dispatch.tuning import Candidate
from gpurt.runtime import Queue, StreamLike

_CACHED_PLANS = 4096


class Op(Generic[P, A]):
    """An operation. Its ``implementations`` are tried in order, and an alias names several of them.

    ``describe`` checks a call's arguments, and gives its problem and operands. The op's public function passes them to
    ``call`` as two tuples, whose items ``varying`` and ``fixed`` name; see ``CallPath.call``. Among them are ``out``
    and ``impl``. An op with a ``leader`` has no preference of its own, and follows that op's.
    """

    def __init__(
        self,
        name: str,
        describe: Callable[..., tuple[P, A]],
        implementations: Sequence[Implementation[P, A]],
        examples: Examples,
        *,
        varying: str,
        fixed: str,
        aliases: Mapping[str, tuple[str, ...]] = MappingProxyType({}),
        leader: Op[Any, Any] | None = None,
    ) -> None:
        self.name, self.describe, self.examples = name, describe, examples
        self.implementations = {each.name: each for each in implementations}
        self.automatic = tuple(each.name for each in implementations if not each.only_on_request)
        self.choices = {name: (name,) for name in self.implementations} | dict(aliases)
        self.preferences: Preferences = leader.preferences if leader else Preferences(name, self.choices)
        self.plan = functools.lru_cache(maxsize=_CACHED_PLANS)(self._plan)
        self._names = f"{varying} {fixed}".split()
        self.call = self.specialised()
        self.call_planned = CallPath(self._prepare_planned).call

    def specialised(self, **options: Any) -> Callable[[Arguments, Arguments, StreamLike], Any]:
        """Like ``call``, but with these of the fixed arguments given once, so that no call has to read them."""
        names = [name for name in self._names if name not in options]
        return CallPath(functools.partial(self._prepare, names, options), self.preferences.unchecked).call

    def request(self, impl: str | None) -> Request:
        """An alias of no implementation asks for nothing."""
        name = self.preferences.current() if impl is None else settings.one_of(impl, self.choices, f"{self.name}: impl")
        return Request(name, is_strict=impl is not None) if name and self.choices[name] else Request()

    def choose(self, problem: P, request: Request, stream: Queue) -> Candidate:
        """What runs the problem, which may be symbolic. Other ops call this too, for their parts."""
        choice: Choice[P, A] = self.plan(symbols.example(problem), request).internal
        if calls.tunes_unasked() and not (stream.is_dry or stream.is_capturing() or tuning.is_under_way()):
            choice.tune_unasked()
        return (Choice(self, problem, request) if symbols.is_symbolic(problem) else choice).candidate

    def _plan(self, problem: P, request: Request) -> Plan[P, A]:
        plan = Plan(Choice(self, problem, request))
        if settings.log().isEnabledFor(logging.DEBUG):
            settings.log().debug("%s", plan.explain())
        return plan

    def _prepare(self, names: list[str], options: dict[str, Any], varying: Arguments, fixed: Arguments) -> Call:
        arguments = dict(zip(names, (*varying, *fixed), strict=True)) | options
        out, impl = arguments.pop("out"), arguments.pop("impl")
        return self._as_call(*self.describe(**arguments), self.request(impl), out)

    def _prepare_planned(self, varying: Arguments, fixed: tuple[Terms, tuple[str, ...]] | Any) -> Call:
        (operands, named, out), (terms, names) = varying, fixed
        if repeated := terms.options.keys() & names:
            raise TypeError(f"{self.name}: {min(repeated)} is fixed by the plan; pass it to gpurt.plan instead")
        problem, described = self.describe(*operands, **dict(zip(names, named, strict=True)), **terms.options)
        for (what, planned), given in zip(terms.fixed.items(), problem.fixed().values(), strict=True):
            if given != planned:
                raise ValueError(f"{self.name}: {what} is {given}, but this plan was made for {planned}")
        return self._as_call(problem, described, terms.request, out)

    def _as_call(self, problem: P, operands: A, request: Request, out: Any) -> Call:
        def choose(stream: Queue) -> Work:
            implementation, runner = self.choose(problem, request, stream)
            return Work(functools.partial(runner, operands), implementation.is_traceable)

        unread = getattr(operands, "unread", 0)
        return Call(self.name, problem.device, operands.arrays(), problem.output, out, choose, unread)
