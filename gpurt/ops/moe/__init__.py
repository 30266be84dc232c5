"""A whole mixture-of-experts layer, from the router's choices to the combined result."""

from __future__ import annotations

from gpurt.ops.dispatch import Op
from gpurt.ops.moe import hopper, portable, reference
from gpurt.ops.moe.examples import EXAMPLES
from gpurt.ops.moe.problem import MoeOperands, MoeProblem, describe
from gpurt.ops.operands import Operand
from gpurt.ops.scaled import Scaled
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import StreamLike

MOE: Op[MoeProblem, MoeOperands] = Op(
    "moe",
    "x w_up w_down expert_ids weights bias_up bias_down out activation precision impl",
    describe,
    [hopper, reference, portable],
    aliases={"fused": ("hopper", "portable")},
    examples=EXAMPLES,
)


def moe(
    x: Operand | Scaled,
    w_up: Operand | Scaled,
    w_down: Operand | Scaled,
    expert_ids: Operand,
    weights: Operand,
    *,
    activation: str = "swiglu",
    bias_up: Operand | None = None,
    bias_down: Operand | None = None,
    precision: str = "highest",
    out: Operand | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """For each token of ``x`` [t, h], the weighted sum of its chosen experts' results.

    An expert computes ``activation(x @ w_up + bias_up) @ w_down + bias_down``, with ``w_up`` [e, h, 2i] and
    ``w_down`` [e, i, h]. ``expert_ids`` and ``weights`` are [t, choices], and an id outside 0 to e - 1 is skipped.

    "swiglu" and "geglu" take their gates from the first half of a row, and "gpt_oss" from its even columns.
    "gelu" and "relu" have no gate, so for them ``w_up`` is [e, h, i].
    """
    arrays, options = (x, w_up, w_down, expert_ids, weights, bias_up, bias_down, out), (activation, precision, impl)
    result: Array = MOE._call(arrays, options, stream)
    return result
