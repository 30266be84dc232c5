"""Code that is traced on one set of numbers must give the plain result on any others that pass its guards."""

import math
import random
from typing import NamedTuple

import pytest

from gpurt import layout, symbols


class Pair(NamedTuple):
    first: int
    second: int


def traced(function, *values):
    trace = symbols.Trace()
    parameters = [trace.parameter(value) for value in values]
    ending = f"return {trace.render(function(*parameters))},"
    lines = [f"def run({', '.join(each.name for each in parameters)}):", *trace.finish(ending), ending]
    exec("\n    ".join(lines), trace.constants)
    return trace.constants["run"]


FUNCTIONS = {
    "arithmetic": lambda a, b: (-a // 3 * 1 + 0, 7 - b, 0 - a, 1 // (abs(b) + 1), a % 5 << 2 | 1, a * 1.0, a / 1),
    "branches": lambda a, b: a - b if a > b else 2 * b if b else -1,
    "equality": lambda a, b: (a == 2, a + b, b != a, 3 in (a, b)),
    "extremes": lambda a, b: (min(a, b), symbols.maximum(a, b, 2), sorted([a, b])[0]),
    "pins": lambda a, b: (f"{a}", len(range(b)), {a: 1}[a], math.gcd(a, 6), a + b),
    "apply": lambda a, b: tuple(symbols.apply(lambda pair: (pair.second,) * (pair.first % 3), Pair(a, b))),
    "objects": lambda a, b: (symbols.apply(divmod, a, 2) == (1, 1), symbols.apply(str, b) != "3", a == None),  # noqa: E711
    "decide": lambda a, b: a * symbols.decide(lambda n: 64 if n > 2 else 16, b),
    "layouts": lambda a, b: Pair(layout.span((abs(a), 2), (b, 4), 4), layout.index((9, 2), (b, 4), slice(a, None))),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_trace_is_right_or_declines(function):
    pick, served = random.Random(0), 0
    for _ in range(20):
        run = traced(function, *(first := (pick.randint(-3, 6), pick.randint(-3, 6))))
        assert run(*first)
        for values in [(a, b) for a in range(-3, 7) for b in range(-3, 7)]:
            if found := run(*values):
                assert repr(found[0]) == repr(function(*values))
                served += 1
    assert served >= 20


def test_arithmetic_leaves_no_guard_and_a_decision_only_its_own():
    assert traced(FUNCTIONS["arithmetic"], 1, 2)(-9, 10**12)
    run = traced(FUNCTIONS["decide"], 1, 3)
    assert (run(5, 1000), run(5, 2)) == ((320,), None)


def test_a_symbol_cannot_be_used_after_its_trace():
    escaped = []
    traced(escaped.append, 5)
    with pytest.raises(AssertionError, match="outlived"):
        int(escaped[0])
