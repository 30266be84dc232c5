"""Decides, for each shape that a switched layer meets, whether gpurt's kernels or PyTorch's run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpurt import settings
from gpurt.bounded import Bounded
from gpurt.torch import calls
from gpurt.torch.ops.conv3d import allows_tf32

Layer: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of x, the weight and the bias

_ROUNDS, _ROUND_MS, _MOST_CALLS = 2, 12.0, 4

CHOICES: Bounded[tuple[Any, ...], bool] = Bounded(4096)  # for each layer and shape, whether gpurt is faster


def run(ours: Layer, theirs: Layer, operands: tuple[Tensor, Tensor, Tensor | None], options: tuple[Any, ...]) -> Tensor:
    """Run the faster of the two. ``options`` are all that they depend on beside the operands."""
    x, w, bias = operands
    dtype, tensors = calls.autocast_type(x), (x, w) if bias is None else (x, w, bias)
    if dtype not in calls.FLOATS or x.device.type not in ("cpu", "cuda") or calls.is_transformed(*tensors):
        return theirs(*operands)
    if not x.is_cuda:
        return ours(*operands)
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch.are_deterministic_algorithms_enabled():
        return (ours if _is_likely_faster(x, w) else theirs)(*operands)

    trains = torch.is_grad_enabled() and (x.requires_grad, w.requires_grad)
    modes = dtype is torch.float32 and allows_tf32(), torch.backends.cudnn.benchmark
    key = x.device, dtype, x.shape, x.stride(), w.shape, w.stride(), options, trains, modes
    if (is_ours := CHOICES.get(key)) is None:
        is_ours = _is_likely_faster(x, w)
        if not (torch.cuda.is_current_stream_capturing() or calls.INTERNALS.has_dispatch_mode()):
            is_ours = CHOICES[key] = is_faster(ours, theirs, operands, is_ours)
    return (ours if is_ours else theirs)(*operands)


def _is_likely_faster(x: Tensor, w: Tensor) -> bool:
    """The rule for when nothing may be timed: gpurt runs if its Hopper kernels serve."""
    on_hopper = not torch.version.hip and torch.cuda.get_device_properties(x.device).major == 9
    return on_hopper and calls.autocast_type(x) is not torch.float32 and w.shape[1] > 1


def is_faster(ours: Layer, theirs: Layer, operands: Sequence[Tensor | None], guess: bool) -> bool:
    """Time both. The calls are back to back, so host time counts for a layer that is too small to hide it."""
    steps = [_step(layer, operands) for layer in (ours, theirs)]
    # Autocast's cache would take a detached activation for a weight, and keep it.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    try:
        # Handing each backward pass to autograd's own thread would take longer than most layers do.
        with torch.cuda.device_of(operands[0]), torch.autograd.set_multithreading_enabled(False), uncached:
            for step in steps:
                step()  # The first call compiles and plans.
            count = min(math.ceil(_ROUND_MS / max(_time(step, 1) for step in steps)), _MOST_CALLS)
            times = [[_time(step, count) for step in steps] for _ in range(_ROUNDS)]
    except torch.OutOfMemoryError:
        settings.warn_once("accelerate: there is not enough memory to time a layer, so its kernel is chosen by rule")
        return guess
    our_ms, their_ms = map(min, zip(*times, strict=True))
    shapes = " and ".join(str(list(each.shape)) for each in operands[:2] if each is not None)
    settings.log().info("accelerate: %.3f ms against PyTorch's %.3f, on %s", our_ms, their_ms, shapes)
    return our_ms < their_ms


def _step(layer: Callable[..., Tensor], operands: Sequence[Tensor | None]) -> Callable[[], None]:
    """The layer, and its backward pass if it will have one, apart from the caller's graph."""
    leaves = [None if each is None else each.detach().requires_grad_(each.requires_grad) for each in operands]

    def step() -> None:
        # An enclosing checkpoint must not count these among its saved tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            y = layer(*leaves)
        if y.requires_grad:
            torch.autograd.grad(y, [each for each in leaves if each is not None and each.requires_grad], y.detach())

    return step


def _time(step: Callable[[], None], count: int) -> float:
    stream = torch.cuda.current_stream()
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    stream.synchronize()
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count
