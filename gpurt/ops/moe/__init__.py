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
    """Run a mixture-of-experts layer: each token of ``x`` [t, h] gets the weighted sum of its chosen experts' results.

    An expert computes ``activation(x @ w_up + bias_up) @ w_down + bias_down``, with ``w_up`` [e, h, 2i], ``w_down``
    [e, i, h], ``bias_up`` [e, 2i] and ``bias_down`` [e, h]. The integer ``expert_ids`` and their routing ``weights``
    are [t, choices], and an id outside 0 to e - 1 is skipped. ``activation`` is one of these:

    - "swiglu" and "geglu" take their gates from the first half of a row, and "gpt_oss" from its even columns.
    - ("swiglu", limit) is ``silu(min(gate, limit)) * clip(up, -limit, limit)``, for a positive limit.
    - "gelu", "relu" and "relu2" (relu squared) have no gate, so ``w_up`` is [e, h, i] and ``bias_up`` is [e, i].

    ``x``, ``w_up`` and ``w_down`` share a type: bfloat16, float16 or float32. Any of them may instead be fp8, and
    ``w_up`` and ``w_down`` may be MXFP4. ``precision="tf32"`` permits TF32 for float32 operands.

    The result is [t, h] in the shared type, which is bfloat16 if ``x`` and ``w_up`` are both quantized. It raises
    TypeError or ValueError for bad arguments, and UnsupportedError if ``impl`` cannot serve them.
    """
    fixed = w_up, w_down, bias_up, bias_down, activation, precision, impl
    result: Array = MOE.call((x, expert_ids, weights, out), fixed, stream)
    return result
