"""The data gradient on the kernels of one of conv3d's own implementations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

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


class _Family(NamedTuple):
    """What the gradient must know of a forward implementation, beyond what every implementation says."""

    evenly: bool = True  # its results' pixels must be evenly spaced
    refusal: Callable[[ConvProblem], str | None] | None = None  # of a whole layer, before it is cut into pieces
    cycles: Callable[[ConvProblem], float] | None = None  # its cost model, if it can take all phases at once


_FAMILIES = {hopper.NAME: _Family(evenly=False, refusal=layers.refusal, cycles=hopper.cycles)}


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
    def __init__(self, forward: Forward, problem: GradientProblem, evenly: bool, at_once: bool, rank: int) -> None:
        self._pieces_for = functools.partial(_pieces, forward, problem, at_once=at_once, rank=rank)
        usual = self._pieces_for(problem.output.spec)
        self.name, self.description = "", "no convolution"
        self.workspace_bytes = usual.script.scratch_bytes
        if not usual.problems:
            return
        lead = usual.runners[_largest(usual)]
        if at_once:
            self.name = f"{lead.name} at once"
            how = "all phases at once,"
        else:
            self.name = lead.name
            how = f"forward convolutions of {len(usual.problems)} shape(s), the largest"
        self.description = "; ".join([f"{how} by {lead.description}", *usual.notes])
        self.workspace_bytes += max(staging.stage(*each, evenly).workspace_bytes for each in usual.problems.items())

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        self._pieces_for(Spec.of(out)).script.run([*operands.arrays().values(), out], stream)


class ByForward:
    def __init__(self, forward: Forward) -> None:
        self.NAME, self._forward = forward.NAME, forward
        self._family = _FAMILIES.get(forward.NAME, _Family())

    def refusal(self, problem: GradientProblem) -> str | None:
        if self._family.refusal and (reason := self._family.refusal(problem.forward)):
            return reason
        return None if self._ways(problem) else self._refusal(problem, at_once=False)

    def runners(self, problem: GradientProblem) -> Iterator[_Runner]:
        for at_once in self._ways(problem):
            pieces = _usual_pieces(problem, at_once)
            candidates = self._forward.runners(_largest(pieces)) if pieces.problems else [None]
            for rank, _ in enumerate(candidates):
                yield _Runner(self._forward, problem, self._family.evenly, at_once, rank)

    def default_variants(self, target: Target) -> list[Variant]:
        return []

    def _refusal(self, problem: GradientProblem, at_once: bool) -> str | None:
        return next(filter(None, map(self._forward.refusal, _usual_pieces(problem, at_once).problems)), None)

    def _ways(self, problem: GradientProblem) -> list[bool]:
        """Whether to take the phases at once: each answer that can serve, the faster first."""
        cycles = self._family.cycles
        offered = (False, True) if cycles and _suits_one_launch(problem.forward.geometry) else (False,)
        ways = [at_once for at_once in offered if not self._refusal(problem, at_once)]
        if cycles and len(ways) > 1:
            ways.sort(key=lambda at_once: sum(map(cycles, _usual_pieces(problem, at_once).launches)))
        return ways
