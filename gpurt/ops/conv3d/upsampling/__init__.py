"""Gives ``upsample`` to an implementation that lacks it, by working the problem out as plain convolutions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.jit.build import Variant
from gpurt.operands import Spec
from gpurt.ops.conv3d.geometry import Geometry
from gpurt.ops.conv3d.problem import ConvOperands, ConvProblem
from gpurt.ops.conv3d.upsampling import enlarging, folding
from gpurt.ops.conv3d.upsampling.enlarging import Enlarging
from gpurt.ops.conv3d.upsampling.folding import Folding
from gpurt.runtime import Queue, View

_Forward: TypeAlias = Implementation[ConvProblem, ConvOperands]


def added_to(plain: _Forward) -> _Forward:
    def runners(problem: ConvProblem) -> Iterator[Runner[ConvOperands]]:
        if not problem.upsamples:
            return iter(plain.runners(problem))
        method = _method(problem)
        return (_Runner(plain, problem, method, *each) for each in enumerate(plain.runners(method.pieces[0])))

    def variants(target: Target) -> list[Variant]:
        return [*plain.default_variants(target), folding.DEFAULT_VARIANT, enlarging.KERNEL]

    refusal, deferral = (functools.partial(_first_reason, each) for each in (plain.refusal, plain.deferral))
    return dataclasses.replace(plain, runners=runners, refusal=refusal, default_variants=variants, deferral=deferral)


def _first_reason(reason: Callable[[ConvProblem], str | None], problem: ConvProblem) -> str | None:
    pieces = _method(problem).pieces if problem.upsamples else [problem]
    return next(filter(None, map(reason, pieces)), None)


def _method(problem: ConvProblem) -> Folding | Enlarging:
    return Folding(problem) if folding.can_fold(problem) else Enlarging(problem)


@dataclasses.dataclass(eq=False)
class _Runner:
    """Each piece runs its candidate of this ``rank``, or its last. ``first`` is that of the first piece."""

    plain: _Forward
    problem: ConvProblem
    method: Folding | Enlarging
    rank: int
    first: Runner[ConvOperands]

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def description(self) -> str:
        return f"{self.method.description}, by {self.first.description}"

    def __call__(self, operands: ConvOperands, out: View, stream: Queue) -> None:
        self.method.run(self._convolve, operands, out, stream)

    def _convolve(self, operands: ConvOperands, out: View, axes: Geometry, stream: Queue) -> None:
        x, w, _, residual, history = operands
        optional = (Spec.of(each) if each else None for each in (residual, history))
        piece = self.problem.piece(axes, Spec.of(x), Spec.of(w), *optional)
        *_, runner = itertools.islice(self.plain.runners(piece), self.rank + 1)
        runner(operands, out, stream)
