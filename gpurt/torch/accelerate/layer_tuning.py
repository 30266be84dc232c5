"""Decides, for each size that a switched layer meets, whether gpurt's kernels or PyTorch's run."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpurt import settings
from gpurt.bounded import Bounded
from gpurt.dispatch.ahead import compiling_ahead
from gpurt.errors import GpurtError
from gpurt.torch import calls
from gpurt.torch.accelerate import regions
from gpurt.torch.accelerate.regions import Mode
from gpurt.torch.ops.conv3d import allows_tf32

Layer: TypeAlias = Callable[..., Tensor]  # of the operands, the first of which is x
Operands: TypeAlias = Sequence[Tensor | None]

FEWEST_ELEMENTS = 1 << 16  # In a smaller layer the host's time decides, and PyTorch takes less of it.
CHOICES: Bounded[tuple[Any, ...], bool] = Bounded(4096)  # for each layer and size, whether gpurt is faster

_ROUNDS, _ROUND_MS, _MOST_CALLS = 2, 12.0, 4


def run(ours: Layer, theirs: Layer, operands: Operands, options: Any, guess: Callable[[], bool]) -> Tensor:
    """Run the faster of the two. ``options`` are all that they depend on beside the operands.

    ``guess`` says whether gpurt is likely to win, for when nothing may be timed.
    """
    region, given = regions.current(), [each for each in operands if each is not None]
    if region.mode is Mode.PROVING or not can_serve(given):
        return theirs(*operands)
    if given[0].is_cuda:
        if max(map(Tensor.numel, given)) < FEWEST_ELEMENTS:
            return theirs(*operands)
        key = _key(given, options)
        if (wins := CHOICES.get(key)) is None:
            if torch.are_deterministic_algorithms_enabled() or not regions.can_time():
                wins = guess()
            elif region.mode is Mode.COMPILING:
                wins = _compiles(ours, operands)
            else:
                wins = CHOICES[key] = _compiles(ours, operands) and is_faster(ours, theirs, operands, guess())
        if not wins:
            return theirs(*operands)
    region.uses_gpurt = True
    return ours(*operands)


def can_serve(tensors: Sequence[Tensor]) -> bool:
    """PyTorch's layers take more than gpurt does: other types and devices, subclasses, sparse and empty tensors."""
    device = tensors[0].device
    for each in tensors:
        if not regions.is_plain(each) or each.dtype not in calls.FLOATS or each.device != device or not each.numel():
            return False
    return device.type in ("cpu", "cuda") and not calls.is_transformed(*tensors)


def _key(tensors: Sequence[Tensor], options: Any) -> tuple[Any, ...]:
    x, modes = tensors[0], (regions.settings(), torch.backends.cudnn.benchmark)
    forms = [(each.requires_grad, each.ndim > 1 and each.stride(1) == 1) for each in tensors]
    return (
        options,
        x.device,
        x.shape[1],
        regions.similarity(x),
        modes,
        x.dtype is torch.float32 and allows_tf32(),
        *forms,
    )


def _compiles(ours: Layer, operands: Operands) -> bool:
    """Build the kernels of both passes together. Return whether gpurt can serve."""
    try:
        with compiling_ahead(), _trial(operands):
            _step(ours, operands)()
    except GpurtError as error:
        settings.warn_once(f"accelerate: a layer runs PyTorch's kernels, since gpurt's cannot: {error}")
        return False
    return True


def is_faster(ours: Layer, theirs: Layer, operands: Operands, guess: bool) -> bool:
    """Time both. The calls are back to back, so host time counts for a layer that is too small to hide it."""
    steps = [_step(layer, operands) for layer in (ours, theirs)]
    try:
        with _trial(operands):
            for step in steps:
                step()  # The first call plans.
            count = min(math.ceil(_ROUND_MS / max(_time(step, 1) for step in steps)), _MOST_CALLS)
            times = [[_time(step, count) for step in steps] for _ in range(_ROUNDS)]
    except torch.OutOfMemoryError:
        settings.warn_once("accelerate: there is not enough memory to time a layer, so its kernel is chosen by rule")
        return guess
    our_ms, their_ms = map(min, zip(*times, strict=True))
    shapes = " and ".join(str(list(each.shape)) for each in operands[:2] if each is not None)
    settings.log().info("accelerate: %.3f ms against PyTorch's %.3f, on %s", our_ms, their_ms, shapes)
    return our_ms < their_ms


@contextlib.contextmanager
def _trial(operands: Operands) -> Iterator[None]:
    # Autocast's cache would take a detached activation for a weight, and keep it.
    uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    # Handing each backward pass to autograd's own thread would take longer than most layers do.
    with torch.cuda.device_of(operands[0]), torch.autograd.set_multithreading_enabled(False), uncached:
        yield


def _step(layer: Layer, operands: Operands) -> Callable[[], None]:
    """The layer, and its backward pass if it will have one, apart from the caller's graph."""
    leaves = [None if each is None else each.detach().requires_grad_(each.requires_grad) for each in operands]

    def step() -> None:
        with regions.unseen_by_checkpoints():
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
