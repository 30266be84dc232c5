"""The copies that remain between convolutions. Each takes and returns NCDHW tensors, and keeps the channels last."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gpurt.layout import TO_CHANNELS_FIRST, TO_CHANNELS_LAST


def to_ndhwc(x: Tensor) -> Tensor:
    """A view that is contiguous if x is channels-last, so that PyTorch's copies of it are vectorised."""
    return x.permute(TO_CHANNELS_LAST)


def from_ndhwc(x: Tensor) -> Tensor:
    return x.permute(TO_CHANNELS_FIRST)


def join_frames(*parts: Tensor) -> Tensor:
    """A new tensor with the frames of each part in turn."""
    return from_ndhwc(torch.cat([to_ndhwc(part) for part in parts], 1).contiguous())


def pick_frames(x: Tensor, indices: Iterable[int]) -> Tensor:
    frames = to_ndhwc(x).unbind(1)
    return from_ndhwc(torch.stack([frames[index] for index in indices], 1))


def last_frames(x: Tensor, count: int, earlier: Tensor | None = None) -> Tensor:
    """A copy of the last ``count`` frames of ``earlier`` and x together. A view would keep all of x alive."""
    missing = count - x.shape[2]
    if missing > 0 and earlier is not None:
        return join_frames(earlier[:, :, -missing:].to(x.device), x)
    return from_ndhwc(to_ndhwc(x[:, :, -count:]).clone(memory_format=torch.contiguous_format))


def depth_to_space(x: Tensor, factors: Sequence[int], repeats: int = 1) -> Tensor:
    """Repeat each channel, and then spread each run of ``prod(factors)`` channels over a box of those extents."""
    extents, repeats = _distinct_extents(factors, repeats)
    cells = to_ndhwc(x).repeat_interleave(repeats, -1) if repeats > 1 else to_ndhwc(x)
    cells = cells.unflatten(-1, (-1, *extents)).expand(-1, -1, -1, -1, -1, *factors)
    boxes = cells.permute(0, 1, 5, 2, 6, 3, 7, 4).contiguous()
    return from_ndhwc(boxes.flatten(5, 6).flatten(3, 4).flatten(1, 2))


def space_to_depth(x: Tensor, factors: Sequence[int], group: int = 1) -> Tensor:
    """Gather each box into channels, and then average each run of ``group`` channels."""
    extents, group = _distinct_extents(factors, group)
    boxes = to_ndhwc(x)
    for axis in (3, 2, 1):
        boxes = boxes.unflatten(axis, (-1, factors[axis - 1]))
    if averaged := [2 * axis + 2 for axis in range(3) if extents[axis] != factors[axis]]:
        boxes = boxes.mean(averaged, keepdim=True)
    cells = boxes.permute(0, 1, 3, 5, 7, 2, 4, 6).contiguous().flatten(4)
    return from_ndhwc(cells.unflatten(-1, (-1, group)).mean(-1) if group > 1 else cells)


def _distinct_extents(factors: Sequence[int], run: int) -> tuple[list[int], int]:
    """Collapse the last axes of a box that a run of channels covers whole. Returns its extents and the run's rest."""
    extents = list(factors)
    for axis in (2, 1, 0):
        if run % extents[axis]:
            break
        run, extents[axis] = run // extents[axis], 1
    return extents, run
