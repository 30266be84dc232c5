"""The calls that gpurt.torch makes to train a layer: the backward pass, and a forward pass that keeps work for it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gpurt import layout, settings
from gpurt.dispatch.calls import Arguments, CallPath
from gpurt.dispatch.scripts import Call, Work
from gpurt.operands import FLOATS, ArrayOutput, Operand, TupleOutput, checks
from gpurt.ops.moe import MOE
from gpurt.ops.moe.activations import Activation
from gpurt.ops.moe.layer import MoeImplementation
from gpurt.ops.moe.problem import describe
from gpurt.runtime import Array, Queue, StreamLike, importing

_DIFFERENTIABLE = ("x", "w_up", "w_down", "weights", "bias_up", "bias_down")


def moe_forward(
    x: Operand,
    w_up: Operand,
    w_down: Operand,
    expert_ids: Operand,
    weights: Operand,
    bias_up: Operand | None = None,
    bias_down: Operand | None = None,
    *,
    activation: Activation = "swiglu",
    precision: str = "highest",
    out: tuple[Operand, Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> tuple[Array, Array]:
    """The result of ``moe``, and its first product, which any implementation of ``moe_backward`` takes as ``kept``."""
    fixed = w_up, w_down, bias_up, bias_down, activation, precision, impl
    result: tuple[Array, Array] = FORWARD_PATH.call((x, expert_ids, weights, out), fixed, stream)
    return result


def moe_backward(
    d_out: Operand,
    x: Operand,
    w_up: Operand,
    w_down: Operand,
    expert_ids: Operand,
    weights: Operand,
    bias_up: Operand | None = None,
    bias_down: Operand | None = None,
    *,
    activation: Activation = "swiglu",
    precision: str = "highest",
    kept: Operand | None = None,
    out: Mapping[str, Operand] | None = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> dict[str, Array]:
    """The gradients of ``moe`` by its operands' names, each with its operand's shape, type and memory order.

    They are those that ``out`` names, or else those of every operand that can have one, which quantized weights cannot.
    """
    names, given = (None, None) if out is None else (tuple(out), tuple(out.values()))
    fixed = w_up, w_down, bias_up, bias_down, activation, precision, impl, names
    result: dict[str, Array] = PATH.call((d_out, x, expert_ids, weights, kept, given), fixed, stream)
    return result


class _Gradients(TupleOutput):
    def join(self, parts: Sequence[Any]) -> Any:
        return dict(zip(self.names, parts, strict=True))

    def publisher(self) -> Any:
        return _Gradients(self.names, ()).join  # A script keeps it, so it must not hold the parts' Symbols.


def _prepare_forward(varying: Arguments, fixed: Arguments) -> Call:
    (x, ids, weights, out), (w_up, w_down, *biases, activation, precision, impl) = varying, fixed
    problem, operands = describe(x, w_up, w_down, ids, weights, *biases, activation=activation, precision=precision)
    checks.check_type("moe: x", operands.x.data.dtype, FLOATS)

    def choose(stream: Queue) -> Work:
        implementation, runner = MOE.choose(problem, MOE.request(impl), stream)
        return Work(functools.partial(runner, operands), implementation.is_traceable)

    output = TupleOutput(("result", "kept"), (problem.output, problem.kept))
    return Call("moe", problem.device, operands.arrays(), output, out, choose)


def _prepare(varying: Arguments, fixed: Arguments) -> Call:
    d_out, x, ids, weights, kept, out = varying
    w_up, w_down, *biases, activation, precision, impl, names = fixed
    problem, operands = describe(x, w_up, w_down, ids, weights, *biases, activation=activation, precision=precision)
    inputs = operands.arrays() | {"d_out": (d_out := importing.view(d_out, "moe: d_out"))}
    if kept is not None:
        inputs["kept"] = kept = importing.view(kept, "moe: kept")
        checks.check_type("moe: kept", kept.dtype, [problem.dtype])
        if kept.shape != problem.kept.shape:
            raise ValueError(f"moe: kept has shape {kept.shape}, but the first product has shape {problem.kept.shape}")
    checks.common_device("moe", inputs)
    checks.check_type("moe: x", inputs["x"].dtype, FLOATS)
    checks.check_type("moe: d_out", d_out.dtype, [problem.dtype])
    if d_out.shape != problem.output.shape:
        raise ValueError(f"moe: d_out has shape {d_out.shape}, but the result has shape {problem.output.shape}")
    possible = tuple([name for name in _DIFFERENTIABLE if name in inputs and inputs[name].dtype in FLOATS])
    names = possible if names is None else names
    likes = [inputs[settings.one_of(name, possible, "moe: a wanted gradient")] for name in names]
    parts = tuple([ArrayOutput(each.shape, each.dtype, tuple(layout.memory_order(each.strides))) for each in likes])

    def choose(stream: Queue) -> Work:
        chosen = MOE.choose(problem, MOE.request(impl), stream).implementation
        assert isinstance(chosen, MoeImplementation)
        return Work(functools.partial(chosen.backward, problem, operands, d_out, kept), chosen.is_traceable)

    return Call("moe", problem.device, inputs, _Gradients(names, parts), out, choose)


FORWARD_PATH = CallPath(_prepare_forward, MOE.preferences.unchecked)
PATH = CallPath(_prepare, MOE.preferences.unchecked)
