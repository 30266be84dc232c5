"""The data gradient on the kernels of one of conv3d's own implementations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.ops.conv3d import staging
from gpurt.ops.conv3d.backward_data.pieces import Pieces
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.hopper import forward as hopper
from gpurt.ops.conv3d.hopper import layers
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.protocol import Implementation
from gpurt.ops.specs import Spec
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

Forward = Implementation[ConvProblem, ConvOperands]

_MOST_PLACES = 32  # in a plane of the window that phases share


@functools.lru_cache(maxsize=256)
def _usual_pieces(problem: GradientProblem, at_once: bool) -> Pieces:
    return Pieces(problem, problem.output.spec, at_once)


@functools.lru_cache(maxsize=1024)
def _pieces(forward: Forward, problem: GradientProblem, out: Spec, at_once: bool, rank: int) -> Pieces:
    """Each piece runs its candidate of this rank, or its last."""
    pieces = Pieces(problem, out, at_once)
    for piece in pieces.problems:
        *_, pieces.runners[piece] = itertools.islice(forward.runners(piece), rank + 1)
    return pieces


def _largest(pieces: Pieces) -> ConvProblem:
    return max(pieces.problems, key=lambda piece: math.prod((*piece.pixels, *piece.w.shape)))


def _suits_one_launch(axes: Geometry) -> bool:
    """There must be several phases, and a fair share of them must have a tap."""
    places = math.prod(ceil_div(axis.taps - 1, axis.stride) + 1 for axis in axes[1:])
    is_plain = all(axis.span == axis.taps and axis.stride <= 2 * axis.taps for axis in axes)
    return is_plain and any(axis.stride > 1 for axis in axes) and places <= _MOST_PLACES


class _Runner:
    def __init__(self, forward: Forward, problem: GradientProblem, at_once: bool, rank: int) -> None:
        self._pieces_for = functools.partial(_pieces, forward, problem, at_once=at_once, rank=rank)
        usual = self._pieces_for(problem.output.spec)
        self.name, self.description, self.workspace_bytes = "", "no convolution", usual.script.scratch_bytes
        if usual.problems:
            lead, evenly = usual.runners[_largest(usual)], forward.NAME != hopper.NAME
            how = (
                "all phases at once,"
                if at_once
                else f"forward convolutions of {len(usual.problems)} shape(s), the largest"
            )
            self.name = lead.name + " at once" * at_once
            self.description = "; ".join([f"{how} by {lead.description}", *usual.notes])
            self.workspace_bytes += max(staging.stage(*each, evenly).workspace_bytes for each in usual.problems.items())

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        self._pieces_for(Spec.of(out)).script.run([*operands.arrays().values(), out], stream)


class ByForward:
    def __init__(self, forward: Forward) -> None:
        self.NAME, self._forward = forward.NAME, forward

    def refusal(self, problem: GradientProblem) -> str | None:
        if self.NAME == hopper.NAME and (reason := layers.refusal(problem.forward)):
            return reason
        return None if self._ways(problem) else self._refusal(problem, at_once=False)

    def runners(self, problem: GradientProblem) -> Iterator[_Runner]:
        for at_once in self._ways(problem):
            pieces = _usual_pieces(problem, at_once)
            candidates = self._forward.runners(_largest(pieces)) if pieces.problems else [None]
            yield from (_Runner(self._forward, problem, at_once, rank) for rank, _ in enumerate(candidates))

    def default_variants(self, target: Target) -> list[Variant]:
        return []

    def _refusal(self, problem: GradientProblem, at_once: bool) -> str | None:
        return next(filter(None, map(self._forward.refusal, _usual_pieces(problem, at_once).problems)), None)

    def _ways(self, problem: GradientProblem) -> list[bool]:
        """Whether to take the phases at once: each answer that can serve, the faster first."""
        offered = (
            (False, True) if self.NAME == hopper.NAME and _suits_one_launch(problem.forward.geometry) else (False,)
        )
        ways = [at_once for at_once in offered if not self._refusal(problem, at_once)]
        if len(ways) > 1:
            ways.sort(key=lambda at_once: sum(map(hopper.cycles, _usual_pieces(problem, at_once).launches)))
        return ways
