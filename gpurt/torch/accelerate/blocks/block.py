"""What gpurt knows about one class of block, and the helpers with which its examples are written."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

# It makes a random tensor of the extents that it is given.
Draw = Callable[..., Tensor]


class Block(NamedTuple):
    """``forward`` replaces the library's, or is None for a container, which runs its own on channels-last tensors.

    ``examples`` calls a module on tiny inputs that reach its branches, and yields everything that must be equal.
    """

    forward: Callable[..., Any] | None
    examples: Callable[[Any, Draw], Iterable[Any]]


def in_channels(module: nn.Module) -> int:
    """The input channels of the module's first convolution."""
    return next(each.in_channels for each in module.modules() if isinstance(each, nn.Conv2d | nn.Conv3d))


def frame_size(module: nn.Module) -> tuple[int, int]:
    """A small height and a different width, which every stride in the module divides."""
    strides = (getattr(each, "stride", None) for each in module.modules())
    step = math.prod(stride[-1] for stride in strides if isinstance(stride, tuple))
    return 2 * step, 3 * step


def clips(*sizes: tuple[int, int]) -> Callable[[Any, Draw], Iterator[Any]]:
    """Examples for a block of one argument, with these pairs of batch size and frames."""

    def examples(module: Any, draw: Draw) -> Iterator[Any]:
        for batch, frames in sizes:
            yield module(draw(batch, in_channels(module), frames, *frame_size(module)))

    return examples


# A single frame, and an even and an odd number of frames, often take different branches.
ANY_CLIP = clips((1, 1), (2, 2), (1, 3))
