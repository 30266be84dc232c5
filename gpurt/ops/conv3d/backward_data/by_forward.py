"""The data gradient on the kernels of one of conv3d's own implementations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.conv3d import staging
from gpurt.ops.conv3d.backward_data.pieces import Pieces
from gpurt.ops.conv3d.gradients import GradientOperands, GradientProblem
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.protocol import Implementation
from gpurt.ops.specs import Spec
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream

Forward = Implementation[ConvProblem, ConvOperands]


@functools.lru_cache(maxsize=256)
def _usual_pieces(problem: GradientProblem) -> Pieces:
    return Pieces(problem, problem.output.spec)


@functools.lru_cache(maxsize=1024)
def _pieces(forward: Forward, problem: GradientProblem, out: Spec, rank: int) -> Pieces:
    """Each piece runs its candidate of this rank, or its last."""
    pieces = Pieces(problem, out)
    for piece in pieces.problems:
        *_, pieces.runners[piece] = itertools.islice(forward.runners(piece), rank + 1)
    return pieces


def _largest(pieces: Pieces) -> ConvProblem:
    return max(pieces.problems, key=lambda piece: math.prod((*piece.pixels, *piece.w.shape)))


class _Runner:
    def __init__(self, forward: Forward, problem: GradientProblem, rank: int) -> None:
        self._pieces_for = functools.partial(_pieces, forward, problem, rank=rank)
        usual = self._pieces_for(problem.output.spec)
        self.name, self.description, self.workspace_bytes = "", "no convolution", usual.script.scratch_bytes
        if usual.problems:
            lead, evenly = usual.runners[_largest(usual)], forward.NAME != "hopper"
            kinds = f"forward convolutions of {len(usual.problems)} shape(s), the largest by {lead.description}"
            self.name, self.description = lead.name, "; ".join([kinds, *usual.notes])
            self.workspace_bytes += max(staging.stage(*each, evenly).workspace_bytes for each in usual.problems.items())

    def __call__(self, operands: GradientOperands, out: Array, stream: Stream) -> None:
        self._pieces_for(Spec.of(out)).script.run([*operands.arrays().values(), out], stream)


class ByForward:
    def __init__(self, forward: Forward) -> None:
        self.NAME, self._forward = forward.NAME, forward

    def refusal(self, problem: GradientProblem) -> str | None:
        problems = _usual_pieces(problem).problems or [problem.forward]
        return next(filter(None, map(self._forward.refusal, problems)), None)

    def runners(self, problem: GradientProblem) -> Iterator[_Runner]:
        pieces = _usual_pieces(problem)
        candidates = self._forward.runners(_largest(pieces)) if pieces.problems else [None]
        return (_Runner(self._forward, problem, rank) for rank, _ in enumerate(candidates))

    def default_variants(self, target: Target) -> list[Variant]:
        return []
