"""The residual block of MONAI's SegResNet."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.blocks import steps
from gpurt.torch.accelerate.blocks.block import Block, Draw, frame_size, in_channels


def res_block(self: Any, x: Tensor) -> Tensor:
    layer = self.conv2.conv
    if x.ndim != 5 or len(self.conv2) != 1 or not isinstance(layer, nn.Conv3d):
        return steps.as_stock(self, x)
    # The library adds in place, so under autocast the sum has the convolution's type.
    shortcut = fused.channels_last(x.to(steps.compute_dtype(layer, x)))
    x = self.conv1(steps.group_norm(self.norm1, shortcut, self.act))
    return fused.convolve(layer, steps.group_norm(self.norm2, x, self.act), residual=shortcut)


def _examples(module: Any, draw: Draw) -> Iterator[Any]:
    height, width = frame_size(module)
    is_3d = any(isinstance(each, nn.Conv3d) for each in module.modules())
    yield module(draw(2, in_channels(module), *[height] * is_3d, height, width))


BLOCKS = {"ResBlock": Block(res_block, _examples)}
