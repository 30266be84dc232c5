"""A layer on any device, built on the portable ragged dot."""

from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.moe import gradients, layer, routing, rows
from gpurt.ops.moe.layer import Layer, MoeImplementation
from gpurt.ops.moe.problem import MoeProblem
from gpurt.ops.ragged_dot import portable


def _default_variants(target: Target) -> list[Variant]:
    return [*routing.VARIANTS, *rows.default_variants(), *gradients.default_variants()]


def _runners(problem: MoeProblem) -> Iterator[Layer]:
    for first, second in zip(*map(portable.PORTABLE.runners, layer.products(problem)), strict=False):
        yield Layer(problem, first, second)


PORTABLE = MoeImplementation(
    "portable", _runners, default_variants=_default_variants, backward=gradients.Backward.compute
)
