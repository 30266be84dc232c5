"""Symbolic sizes, which let planning code run once and then serve calls of other sizes.

A Symbol behaves as the number that it has in the call being traced, and its Trace writes down what is done with it.
Arithmetic gives new Symbols. A comparison gives a plain bool, and leaves a guard that a later call must pass too.
Any other use, such as hashing, printing or indexing, pins the Symbol: it leaves a guard on its exact value.
So planning code serves more sizes the less it pins and compares. Only ``is`` and ``isinstance`` see through a Symbol.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

T = TypeVar("T")

_VARIABLE = re.compile(r"\bv\d+\b")
_IDENTITIES = {"{} + {}": 0, "{} - {}": 0, "{} * {}": 1, "{} // {}": 1}  # right operands that change nothing


class Trace:
    """Straight-line Python: assignments to the variables v0, v1 and so on, and guards that return None."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self._names: dict[Any, str] = {}
        self._symbols: dict[str, Symbol] = {}  # by expression, so that each is computed once
        self._lines: dict[str, bool] = {}  # each with whether it must stay even if its variable is unused
        self._is_finished = False

    def parameter(self, value: Any) -> Symbol:
        """A variable that the caller's own code assigns."""
        name = f"v{len(self._symbols)}"
        return self._symbols.setdefault(name, Symbol(self, name, value))

    def assign(self, expression: str, value: Any, may_raise: bool = False) -> Any:
        assert not self._is_finished, "a Symbol has outlived its trace"
        if expression not in self._symbols:
            self._symbols[expression] = symbol = Symbol(self, f"v{len(self._symbols)}", value)
            self._lines[f"{symbol.name} = {expression}"] = may_raise
        return _unpinned(self._symbols[expression])

    def guard(self, condition: str, holds: bool) -> None:
        assert not self._is_finished, "a Symbol has outlived its trace"
        self._lines[f"if {'not ' * holds}({condition}): return None"] = True

    def render(self, value: Any) -> str:
        """An expression for a value, which may be a tuple with Symbols anywhere inside it."""
        if type(value := _unpinned(value)) is Symbol:
            assert value.trace is self, "a Symbol has outlived its trace"
            return value.name
        if _trace_of(value):
            return self.render_tuple(value, self.render)
        if (value := example(value)) is None or type(value) in (int, bool):
            return f"({value})" if value and value < 0 else str(value)
        key: Any = id(value)
        with contextlib.suppress(TypeError):
            hash(value)
            key = value, repr(value)  # The text tells 2 from 2.0.
        self.constants.setdefault(name := self._names.setdefault(key, f"c{len(self._names)}"), value)
        return name

    def render_tuple(self, value: tuple[Any, ...], render: Callable[[Any], str]) -> str:
        items = f"({''.join(f'{render(item)}, ' for item in value)})"
        return f"new({self.render(type(value))}, {items})" if hasattr(value, "_fields") else items

    def finish(self, then: str) -> list[str]:
        """The guards, and the assignments that they or the code in ``then`` need."""
        self._is_finished = True
        needed, kept = set(_VARIABLE.findall(then)), []
        for line, stays in reversed(self._lines.items()):
            if stays or line.partition(" ")[0] in needed:
                needed.update(_VARIABLE.findall(line))
                kept.append(line)
        return kept[::-1]


def _arithmetic(template: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, int | float | Symbol) for other in others):
            return NotImplemented
        operands = [_unpinned(each) for each in ((*others, self) if reflected else (self, *others))]
        value = function(*map(example, operands))
        if function in (operator.add, operator.mul) and type(operands[0]) is not Symbol:
            operands.reverse()
        if not (trace := _trace_of(tuple(operands))):
            return value
        if isinstance(operands[-1], int) and operands[-1] == _IDENTITIES.get(template) and type(value) is int:
            return operands[0]
        return trace.assign(template.format(*map(trace.render, operands)), value)

    return method


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(self.value, int | float) or not isinstance(example(other), int | float):
            return decide(function, self, other)
        holds = function(self.value, example(other))
        if self is not other and (trace := _trace_of((self, other))):
            trace.guard(f"{trace.render(self)} {sign} {trace.render(other)}", holds)
            if sign == ("==" if holds else "!=") and not _trace_of(other):
                self.is_pinned = True
        return holds

    return method


class Symbol:
    """A value that a later call may change. Type checkers see it as that value's type."""

    __slots__ = ("is_pinned", "name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value, self.is_pinned = trace, name, value, False

    __add__, __radd__ = (_arithmetic("{} + {}", operator.add, each) for each in (False, True))
    __sub__, __rsub__ = (_arithmetic("{} - {}", operator.sub, each) for each in (False, True))
    __mul__, __rmul__ = (_arithmetic("{} * {}", operator.mul, each) for each in (False, True))
    __truediv__, __rtruediv__ = (_arithmetic("{} / {}", operator.truediv, each) for each in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic("{} // {}", operator.floordiv, each) for each in (False, True))
    __mod__, __rmod__ = (_arithmetic("{} % {}", operator.mod, each) for each in (False, True))
    __lshift__, __rlshift__ = (_arithmetic("{} << {}", operator.lshift, each) for each in (False, True))
    __or__, __ror__ = (_arithmetic("{} | {}", operator.or_, each) for each in (False, True))
    __neg__, __abs__ = _arithmetic("-{}", operator.neg), _arithmetic("abs({})", abs)
    bit_length = _arithmetic("{}.bit_length()", int.bit_length)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return bool(self != 0 if isinstance(self.value, int | float) else decide(bool, self))

    def __getitem__(self, index: int) -> Any:
        return self.value[index] if self.is_pinned else self.trace.assign(f"{self.name}[{index}]", self.value[index])

    def __iter__(self) -> Iterator[Any]:
        """A Symbol for each item of a tuple. Its length is guarded."""
        if not self.is_pinned:
            self.trace.guard(f"len({self.name}) == {len(self.value)}", holds=True)
        return map(self.__getitem__, range(len(self.value)))

    def __index__(self) -> int:
        return operator.index(pin(self))

    def __float__(self) -> float:
        return float(pin(self))

    def __hash__(self) -> int:
        return hash(pin(self))

    def __repr__(self) -> str:
        return repr(pin(self))

    def __format__(self, spec: str) -> str:
        return format(pin(self), spec)


def _unpinned(value: Any) -> Any:
    return value.value if type(value) is Symbol and value.is_pinned else value


def _trace_of(value: Any) -> Trace | None:
    """The trace of the value's first Symbol that is not pinned."""
    if type(value) is Symbol:
        return None if value.is_pinned else value.trace
    return next(filter(None, map(_trace_of, value)), None) if isinstance(value, tuple) else None


def is_symbolic(value: Any) -> bool:
    return _trace_of(value) is not None


def example(value: T) -> T:
    """The value in the call being traced, with no guard. Nothing that is launched may depend on it."""
    if type(value) is Symbol:
        return cast(T, cast(Symbol, value).value)
    if isinstance(value, tuple):
        return cast(T, tuple.__new__(type(value) if hasattr(value, "_fields") else tuple, map(example, value)))
    return value


def pin(value: Any) -> Any:
    """The value in the call being traced, with a guard that later calls have it too. It may be a tuple of Symbols."""
    for each in value if isinstance(value, tuple) else ():
        pin(each)
    if type(value) is Symbol and not value.is_pinned:
        value.trace.guard(f"{value.name} == {value.trace.render(value.value)}", holds=True)
        value.is_pinned = True
    return example(value)


def apply(function: Callable[..., T], *arguments: Any) -> T:
    """``function(*arguments)``, untraced: it is called again for each new size, so its branches leave no guards.

    It must be pure. Its arguments may be tuples with Symbols inside. A result that is a tuple can be unpacked.
    """
    value = function(*example(arguments))
    if not (trace := _trace_of(arguments)):
        return value
    call = f"{trace.render(function)}({', '.join(map(trace.render, arguments))})"
    return cast(T, trace.assign(call, value, may_raise=True))


def decide(function: Callable[..., T], *arguments: Any) -> T:
    """Like ``apply``, for a choice such as a tile shape. The only guard is that the choice stays the same."""
    return cast(T, pin(apply(function, *arguments)))


def _extreme(function: Callable[[Any, Any], Any], sign: str) -> Callable[..., int]:
    def of_two(a: Any, b: Any) -> Any:
        if not (trace := _trace_of((a, b))):
            return function(example(a), example(b))
        first, second = trace.render(a), trace.render(b)
        return trace.assign(f"{first} if {first} {sign} {second} else {second}", function(example(a), example(b)))

    return lambda *values: functools.reduce(of_two, values)


# These are min and max, with no guard on which value wins.
minimum, maximum = _extreme(min, "<="), _extreme(max, ">=")
