"""A layer on any device, round the portable ragged dot."""

from __future__ import annotations

from collections.abc import Iterator

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.moe import layer, routing, rows
from gpurt.ops.moe.layer import InThreePasses, Layer
from gpurt.ops.moe.problem import MoeProblem
from gpurt.ops.ragged_dot import portable

NAME = "portable"


def refusal(problem: MoeProblem) -> str | None:
    return None


def default_variants(target: Target) -> list[Variant]:
    return [*routing.VARIANTS, *rows.default_variants()]


def runners(problem: MoeProblem) -> Iterator[Layer]:
    for first, second in zip(*map(portable.runners, layer.products(problem)), strict=False):
        yield Layer(problem, InThreePasses(problem, first), second)
