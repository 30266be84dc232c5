"""The data gradient on the kernels of conv3d's own implementations."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gpurt.dispatch import Implementation, Runner
from gpurt.layout import ceil_div
from gpurt.operands import Spec
from gpurt.ops.conv3d import portable
from gpurt.ops.conv3d.backward_data.pieces import Pieces
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradient_problem import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import forward as hopper, layers
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.runtime import Queue, View

_Forward: TypeAlias = Implementation[ConvProblem, ConvOperands]

_MOST_WINDOW_TAPS = 32  # in a plane of the window that phases share


class _Runner:
    """Each piece runs its candidate of this ``rank``, or its last."""

    def __init__(self, forward: _Forward, problem: GradientProblem, at_once: bool, rank: int) -> None:
        self._forward, self._problem, self._at_once, self._rank = forward, problem, at_once, rank

    @property
    def name(self) -> str:
        problems = _problems(self._problem, self._at_once)
        return self._runner(_largest(problems)).name + " at once" * self._at_once if problems else ""

    @property
    def description(self) -> str:
        if not (problems := _problems(self._problem, self._at_once)):
            return "no convolution"
        how = f"forward convolutions of {len(set(problems))} shape(s), the largest"
        return f"{'all phases at once,' if self._at_once else how} by {self._runner(_largest(problems)).description}"

    def __call__(self, operands: GradientOperands, out: View, stream: Queue) -> None:
        Pieces(self._problem, Spec.of(out), self._at_once).run(self._runner, operands, out, stream)

    def _runner(self, piece: ConvProblem) -> Runner[ConvOperands]:
        return list(itertools.islice(self._forward.runners(piece), self._rank + 1))[-1]


def _problems(problem: GradientProblem, at_once: bool) -> list[ConvProblem]:
    """The pieces for a result that gpurt allocates. It raises UnsupportedError if there are too many."""
    return Pieces(problem, problem.output.spec, at_once).problems


def _largest(problems: Sequence[ConvProblem]) -> ConvProblem:
    return max(problems, key=lambda piece: math.prod((*piece.pixels, *piece.w.shape)))


def _runners(forward: _Forward, problem: GradientProblem, ways: dict[bool, list[ConvProblem]]) -> Iterator[_Runner]:
    """For each way, a runner for each candidate of its largest piece."""
    for at_once, problems in ways.items():
        yield _Runner(forward, problem, at_once, 0)
        count = len(list(forward.runners(_largest(problems)))) if problems else 1
        yield from (_Runner(forward, problem, at_once, rank) for rank in range(1, count))


def _suits_one_launch(axes: Geometry) -> bool:
    """There must be several phases, and a fair share of them must have a tap."""
    window_taps = math.prod(ceil_div(axis.taps - 1, axis.stride) + 1 for axis in axes[1:])
    is_plain = all(axis.span == axis.taps and axis.stride <= 2 * axis.taps for axis in axes)
    return is_plain and any(axis.stride > 1 for axis in axes) and window_taps <= _MOST_WINDOW_TAPS


def _hopper_ways(problem: GradientProblem) -> dict[bool, list[ConvProblem]]:
    """The pieces of each way that can serve, by whether it takes all phases at once. The faster way comes first."""
    offered = (False, True) if _suits_one_launch(problem.forward.geometry) else (False,)
    ways = {at_once: _problems(problem, at_once) for at_once in offered}
    ways = {at_once: problems for at_once, problems in ways.items() if not any(map(hopper.HOPPER.refusal, problems))}
    return dict(reversed(ways.items())) if len(ways) > 1 and hopper.is_faster(ways[True], ways[False]) else ways


def _hopper_refusal(problem: GradientProblem) -> str | None:
    if (reason := layers.refusal(problem.forward)) or _hopper_ways(problem):
        return reason
    return next(filter(None, map(hopper.HOPPER.refusal, _problems(problem, at_once=False))))


def _portable_runners(problem: GradientProblem) -> Iterator[_Runner]:
    return _runners(portable.PORTABLE, problem, {False: _problems(problem, at_once=False)})


HOPPER = Implementation("hopper", lambda each: _runners(hopper.HOPPER, each, _hopper_ways(each)), _hopper_refusal)
PORTABLE = Implementation("portable", _portable_runners)
