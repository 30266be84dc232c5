"""Several layers as one node of autograd, which takes longer over a node than the GPU does over a small layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurt.torch.operations import eager_function


class Step(NamedTuple):
    """A layer's eager Function, in its two passes and whole. It takes x, a weight, a bias and then ``rest``."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Sequence[Tensor | None]]
    apply: Callable[..., Tensor]
    rest: tuple[Any, ...]

    def adding(self, residual: Tensor) -> "Step":
        """The same step with a residual. It must be a convolution, whose ``rest`` starts with one."""
        return self._replace(rest=(residual, *self.rest[1:]))


class _Context:
    """Stands for autograd's context in one step."""

    saved_tensors: Sequence[Tensor | None]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


def _with_residual(steps: Sequence[Step], adds_input: bool, x: Tensor) -> Sequence[Step]:
    return (*steps[:-1], steps[-1].adding(x)) if adds_input else steps


def _forward(ctx: Any, steps: Sequence[Step], adds_input: bool, x: Tensor, *parameters: Tensor | None) -> Tensor:
    saved: list[Tensor | None] = []
    ctx.steps, ctx.adds_input, ctx.parameters, ctx.contexts = steps, adds_input, parameters, []
    for index, step in enumerate(_with_residual(steps, adds_input, x)):
        x = step.forward(own := _Context(), x, *parameters[2 * index : 2 * index + 2], *step.rest)
        ctx.contexts.append((own, slice(len(saved), len(saved) + len(own.saved_tensors))))
        saved += vars(own).pop("saved_tensors")  # Autograd must hold them, so that checkpoints can drop them.
    ctx.save_for_backward(*saved)
    return x


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
    if torch.is_grad_enabled():
        return None, None, *_with_a_graph(ctx, saved[0], dy, needed)
    found: list[Any] = [None] * len(needed)
    dx = dy
    for index in reversed(range(len(ctx.steps))):
        (own, place), parameters = ctx.contexts[index], slice(2 * index + 1, 2 * index + 3)
        is_reached = any(needed[: parameters.start])
        own.saved_tensors, own.needs_input_grad = saved[place], (is_reached, *needed[parameters], False)
        dx, *found[parameters] = ctx.steps[index].backward(own, dx)[:3]
        del own.saved_tensors
        if not is_reached:
            break
    found[0] = (dx + dy if ctx.adds_input else dx) if needed[0] else None
    return None, None, *found


def _with_a_graph(ctx: Any, x: Tensor, dy: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """The saved activations have no history, so the layers run again, each as a node."""
    # Views keep the derivatives partial, even if the layers share a parameter.
    y, *parameters = inputs = [None if each is None else each.view_as(each) for each in (x, *ctx.parameters)]
    assert y is not None
    for index, step in enumerate(_with_residual(ctx.steps, ctx.adds_input, y)):
        y = step.apply(y, *parameters[2 * index : 2 * index + 2], *step.rest)
    wanted: list[Any] = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    return [next(found) if each else None for each in needed]


# It takes the steps, whether the last adds x to its result, x, and a weight and a bias for each step.
run = eager_function("chain", _forward, _backward)
