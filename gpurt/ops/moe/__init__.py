"""A whole mixture-of-experts layer, from the router's choices to the combined result."""

from gpurt.dispatch import Op
from gpurt.operands import Operand, Scaled
from gpurt.ops.moe.examples import EXAMPLES
from gpurt.ops.moe.hopper import HOPPER
from gpurt.ops.moe.portable import PORTABLE
from gpurt.ops.moe.problem import describe
from gpurt.ops.moe.reference import NUMPY
from gpurt.runtime import Array, StreamLike

MOE = Op(
    "moe",
    describe,
    [HOPPER, NUMPY, PORTABLE],
    EXAMPLES,
    varying="x expert_ids weights out",
    fixed="w_up w_down bias_up bias_down activation precision impl",
    aliases={"fused": ("hopper", "portable")},
)


def moe(
    x: Operand | Scaled,
    w_up: Operand | Scaled,
    w_down: Operand | Scaled,
    expert_ids: Operand,
    weights: Operand,
    *,
    activation: str | tuple[str, float] = "swiglu",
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
    ("swiglu", limit) is ``silu(min(gate, limit)) * clip(up, -limit, limit)``, for a positive limit.
    "gelu", "relu" and "relu2", which is relu squared, have no gate, so for them ``w_up`` is [e, h, i].

    Operands are bfloat16, float16, float32 or fp8, and the weights may be MXFP4. The result [t, h] has their type, or
    bfloat16 if they are quantized. It raises TypeError or ValueError for bad operands, and UnsupportedError if
    ``impl`` cannot serve them.
    """
    fixed = w_up, w_down, bias_up, bias_down, activation, precision, impl
    result: Array = MOE.call((x, expert_ids, weights, out), fixed, stream)
    return result
