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
from gpurt.torch.accelerate import availability, memo, regions, tensors, trials
from gpurt.torch.accelerate.regions import Mode, Region

Layer: TypeAlias = Callable[..., Tensor]  # of the operands, the first of which is x
Operands: TypeAlias = Sequence[Tensor | None]

FEWEST_ELEMENTS = 1 << 16  # In a smaller layer the host's time decides, and PyTorch takes less of it.
CHOICES: Bounded[memo.Key, float] = Bounded(4096)  # for each layer and size, the milliseconds that gpurt gains
OVERHEAD_MS = 0.01  # about what the host spends on choosing, for each layer, whichever kernel then runs

_ROUNDS, _ROUND_MS, _MOST_CALLS = 2, 12.0, 4


def run(
    ours: Layer,
    theirs: Layer,
    operands: Operands,
    options: Any,
    guess: Callable[[], bool],
    otherwise: Callable[[], Tensor] | None = None,
) -> Tensor:
    """Run the faster of the two. ``options`` are all that they depend on beside the operands.

    ``guess`` says whether gpurt is likely to win, for when nothing may be timed. ``otherwise`` runs in place of
    ``theirs``, except while the two are timed.
    """
    region = regions.current()
    loser: Layer = theirs if otherwise is None else lambda *operands: otherwise()
    if region.mode is Mode.PROVING:
        return loser(*operands)
    key = _key(operands, options, region)
    if key not in CHOICES:  # A known key has passed these two tests, since it holds all that they read.
        given = [each for each in operands if each is not None]
        if not can_serve(given):
            return loser(*operands)
        if given[0].is_cuda and max(map(Tensor.numel, given)) < FEWEST_ELEMENTS:
            CHOICES[key] = 0.0
    try:
        gain_ms = CHOICES[key] if key in CHOICES else _find_gain(ours, theirs, operands, key, guess)
        if gain_ms is not None and gain_ms > OVERHEAD_MS:
            result = ours(*operands)
            region.saved_ms += gain_ms - OVERHEAD_MS
            return result
    except (GpurtError, TypeError, ValueError) as error:
        result = run_lost(loser, operands)  # If the fault is the caller's, PyTorch raises its own error.
        availability.warn_of(error)
        CHOICES[key] = 0.0
        return result
    return loser(*operands) if gain_ms is None else run_lost(loser, operands)


def run_lost(theirs: Layer, operands: Operands) -> Tensor:
    """Run PyTorch's layer for good. The time spent on choosing then counts against the region."""
    regions.current().saved_ms -= OVERHEAD_MS
    return theirs(*operands)


def can_serve(given: Sequence[Tensor]) -> bool:
    """PyTorch's layers take more than gpurt does: other types and devices, subclasses, sparse and empty tensors."""
    device = given[0].device
    for each in given:
        if not tensors.is_plain(each) or each.dtype not in calls.FLOATS or each.device != device or not each.numel():
            return False
    return device.type in ("cpu", "cuda") and not calls.is_transformed(*given)


def _key(operands: Any, options: Any, region: Region) -> memo.Key:
    """The settings are read once, since a region's code cannot change them. No region opens under a transform."""
    region.settings = region.settings or memo.settings()
    x, key = operands[0], [options, region.settings]
    for each in operands:
        key += (None,) if each is None else (type(each), each.dtype, each.layout, each.get_device(), each.requires_grad)
    return *key, x.shape[1], x.stride(1) == 1, *memo.kind(x)


def _find_gain(ours: Layer, theirs: Layer, operands: Any, key: memo.Key, guess: Callable[[], bool]) -> float | None:
    """The milliseconds that gpurt gains. None says that PyTorch runs this time, though it has not won."""
    if not (x := operands[0]).is_cuda:
        return math.inf
    if not availability.has_kernels(x.device):
        gain_ms = 0.0
    elif torch.are_deterministic_algorithms_enabled():  # Timing could choose differently in another process.
        gain_ms = math.inf if guess() else 0.0
    elif not trials.can_time(x):
        return math.inf if guess() else None
    else:
        with compiling_ahead(), _trial(x):  # The kernels of both passes are built together.
            _step(ours, operands)()
        if regions.current().mode is Mode.COMPILING:
            return math.inf
        gain_ms = measure_gain(ours, theirs, operands, guess())
    CHOICES[key] = gain_ms
    return gain_ms


def measure_gain(ours: Layer, theirs: Layer, operands: Any, guess: bool) -> float:
    """Time both. The calls are back to back, so host time counts for a layer that is too small to hide it."""
    steps = [_step(layer, operands) for layer in (ours, theirs)]
    try:
        with _trial(operands[0]):
            for step in steps:
                step()  # The first call plans.
            count = min(math.ceil(_ROUND_MS / max(1e-3, *(_time(step, 1) for step in steps))), _MOST_CALLS)
            times = [[_time(step, count) for step in steps] for _ in range(_ROUNDS)]
    except torch.OutOfMemoryError:
        settings.warn_once("accelerate: there is not enough memory to time a layer, so its kernel is chosen by rule")
        return math.inf if guess else 0.0
    our_ms, their_ms = map(min, zip(*times, strict=True))
    shapes = " and ".join(str(list(each.shape)) for each in operands[:2] if each is not None)
    settings.log().info("accelerate: %.3f ms against PyTorch's %.3f, on %s", our_ms, their_ms, shapes)
    return float(their_ms - our_ms)


@contextlib.contextmanager
def _trial(x: Tensor) -> Iterator[None]:
    # Handing each backward pass to autograd's own thread would take longer than most layers do.
    with torch.cuda.device_of(x), torch.autograd.set_multithreading_enabled(False), trials.unseen():
        yield


def _step(layer: Layer, operands: Operands) -> Callable[[], None]:
    """The layer, and its backward pass if it will have one, apart from the caller's graph."""
    is_tracked = torch.is_grad_enabled()
    leaves = [each if each is None or not (is_tracked and each.requires_grad) else _leaf(each) for each in operands]

    def step() -> None:
        if (y := layer(*leaves)).requires_grad and is_tracked:
            torch.autograd.grad(y, [each for each in leaves if each is not None and each.requires_grad], y.detach())

    return step


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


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
