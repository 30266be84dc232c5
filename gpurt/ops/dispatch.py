"""Chooses an implementation for a problem, and keeps the choice as a Plan."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar

from gpurt import settings
from gpurt.backends.protocol import Target
from gpurt.dtypes import DType
from gpurt.errors import UnsupportedError
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.ops.example import Examples
from gpurt.ops.operands import check_out
from gpurt.runtime import arrays, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream, StreamLike

_CACHED_PLANS = 4096
_KEPT_PREFERENCES = 256


class Problem(Hashable, Protocol):
    """All that shapes a plan, and so its key."""

    @property
    def device(self) -> Device: ...
    @property
    def out_shape(self) -> Ints: ...
    @property
    def out_type(self) -> DType: ...
    def options(self) -> dict[str, Any]:
        """The op's arguments other than its arrays."""

    def fixed(self) -> dict[str, Any]:
        """What every call of one plan must share, by names that a user knows."""


class Operands(Protocol):
    def arrays(self) -> dict[str, Array]:
        """Those on the problem's device, by name."""


P = TypeVar("P", bound=Problem)
A = TypeVar("A", bound=Operands)
P_contra = TypeVar("P_contra", contravariant=True)
A_contra = TypeVar("A_contra", contravariant=True)


class Runner(Protocol[A_contra]):
    """An implementation, prepared for one problem. It compiles nothing until it is called."""

    description: str
    workspace_bytes: int

    def __call__(self, operands: A_contra, out: Array, stream: Stream) -> None: ...


class Implementation(Protocol[P_contra, A_contra]):
    """A module that can compute an op."""

    NAME: str

    def refusal(self, problem: P_contra) -> str | None:
        """Why it cannot serve this problem, in words that a user can act on."""

    def prepare(self, problem: P_contra) -> Runner[A_contra]: ...

    def default_variants(self, target: Target) -> list[Variant]:
        """The kernels that common problems need."""


class Op(Generic[P, A]):
    """An operation. ``implementations`` are tried in order, and an alias names several of them."""

    def __init__(
        self,
        name: str,
        describe: Callable[..., tuple[P, A]],
        implementations: Sequence[Implementation[P, A]],
        aliases: Mapping[str, tuple[str, ...]],
        examples: Examples,
    ) -> None:
        self.name, self.describe, self.examples = name, describe, examples
        self.implementations = {each.NAME: each for each in implementations}
        self.choices = {name: (name,) for name in self.implementations} | dict(aliases)
        # The last one counts. Each is kept so that it can withdraw itself, whatever other threads have done.
        self.preferences: collections.deque[Preference] = collections.deque(maxlen=_KEPT_PREFERENCES)
        self.preferences_in_block: ContextVar[tuple[Preference, ...]] = ContextVar(f"gpurt_{name}", default=())
        self._variable = f"GPURT_{name.upper()}"
        self._plan = functools.lru_cache(maxsize=_CACHED_PLANS)(self._choose)

    def plan(self, problem: P, impl: str | None) -> Plan[P, A]:
        if impl is not None:
            return self._plan(problem, settings.one_of(impl, self.choices, f"{self.name}: impl"), True)
        stated = self.preferences_in_block.get() or self.preferences.copy()
        preferred = stated[-1].impl if stated else None
        if preferred is None and (variable := settings.read(self._variable)):
            preferred = settings.one_of(variable, self.choices, self._variable)
        return self._plan(problem, preferred, False)

    def _choose(self, problem: P, asked: str | None, strict: bool) -> Plan[P, A]:
        refusals = {name: each.refusal(problem) for name, each in self.implementations.items()}
        first = self.choices[asked] if asked else ()
        candidates = first if strict else (*first, *self.implementations)
        chosen = next((name for name in candidates if not refusals[name]), None)
        if chosen is None:
            reasons = "; ".join(f"{name} {refusals[name]}" for name in dict.fromkeys(candidates))
            raise UnsupportedError(f"{self.name}: {reasons}")
        if first and chosen not in first:
            reasons = "; ".join(f"{name} {refusals[name]}" for name in first)
            settings.warn_once(f"{self.name}: running {chosen}, not the preferred {asked}: {reasons}")
        passed_over = (
            f"{asked} was {'asked for' if strict else 'preferred'}" if chosen in first else f"{chosen} comes first"
        )
        others = {name: refusal or f"could serve, but {passed_over}" for name, refusal in refusals.items()}
        del others[chosen]
        plan = Plan(self, problem, chosen, others)
        settings.log().debug("%s", plan.explain())
        return plan


class Plan(Generic[P, A]):
    """An op's implementation, chosen and prepared for operands of one shape, type and layout."""

    def __init__(self, op: Op[P, A], problem: P, impl: str, others: Mapping[str, str]) -> None:
        self._op, self._problem, self._others = op, problem, others
        self._runner = op.implementations[impl].prepare(problem)
        self.impl = impl
        self.workspace_bytes = self._runner.workspace_bytes

    def explain(self) -> str:
        """What runs, and why each other implementation does not."""
        lines = [f"{self._op.name}: {self._problem}", f"  runs {self.impl}: {self._runner.description}"]
        return "\n".join([*lines, *(f"  {name} {reason}" for name, reason in self._others.items())])

    def __call__(self, *operands: Any, out: Any = None, stream: StreamLike = None, **named: Any) -> Array:
        """Run it on array operands like those that it was planned for. Run-time sizes and strides may differ."""
        problem, described = self._op.describe(*operands, **named, **self._problem.options())
        if problem == self._problem:
            return self._run(described, out, stream)
        for (what, planned), given in zip(self._problem.fixed().items(), problem.fixed().values(), strict=True):
            if given != planned:
                raise ValueError(f"{self._op.name}: {what} is {given}, but this plan was made for {planned}")
        return self._op.plan(problem, self.impl)._run(described, out, stream)

    def _run(self, operands: A, out: Any, stream: StreamLike) -> Array:
        problem, inputs = self._problem, operands.arrays()
        used = [array._buffer for array in inputs.values()]
        if out is not None:
            result = check_out(self._op.name, out, problem.out_shape, problem.out_type, problem.device, inputs)
            used.append(result._buffer)
        chosen = streams.resolve(stream, problem.device, used)
        if out is None:
            result = arrays.new(chosen, problem.out_shape, problem.out_type)
        if 0 not in result.shape:
            self._runner(operands, result, chosen)
        return result

    def __repr__(self) -> str:
        return f"Plan({self._op.name}, {self.impl}, {self._problem})"


class Preference:
    """The result of ``gpurt.prefer``. Entering it narrows the preference to the block and thread."""

    def __init__(self, op: Op[Any, Any], impl: str | None) -> None:
        self._op = op
        self.impl = None if impl is None else settings.one_of(impl, op.choices, f"{op.name}: impl")
        op.preferences.append(self)

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # it has been entered before
            self._op.preferences.remove(self)
        self._op.preferences_in_block.set((*self._op.preferences_in_block.get(), self))

    def __exit__(self, *exception: object) -> None:
        self._op.preferences_in_block.set(self._op.preferences_in_block.get()[:-1])
