"""The residual block of MONAI's SegResNet."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gpurt.torch.accelerate import fused, small_layers
from gpurt.torch.accelerate.blocks import steps
from gpurt.torch.accelerate.blocks.block import Block, Draw, frame_size, in_channels


def res_block(self: Any, x: Tensor) -> Tensor:
    norm1, conv1, norm2, conv2, act = self.norm1, self.conv1, self.norm2, self.conv2, self.act
    if x.ndim != 5 or len(conv2) != 1 or not isinstance(layer := conv2.conv, nn.Conv3d):
        return steps.as_stock(self, x)
    # The library adds in place, so under autocast the sum has the convolution's type.
    shortcut = fused.channels_last(x.to(steps.compute_dtype(layer, x)))

    def separately() -> Tensor:
        y = conv1(steps.group_norm(norm1, shortcut, act))
        return fused.convolve(layer, steps.group_norm(norm2, y, act), residual=shortcut)

    name, first = fused.activation_of(act), conv1.conv
    are_plain = all(map(fused.is_plain_norm, (norm1, norm2))) and all(map(small_layers.is_plain_conv3d, (first, layer)))
    if not (name and are_plain and len(conv1) == 1):
        return separately()
    links = (norm1, name), (first, None), (norm2, name), (layer, None)
    return small_layers.run(links, shortcut, separately, adds_input=True)


def _examples(module: Any, draw: Draw) -> Iterator[Any]:
    height, width = frame_size(module)
    is_3d = any(isinstance(each, nn.Conv3d) for each in module.modules())
    yield module(draw(2, in_channels(module), *[height] * is_3d, height, width))


BLOCKS = {"ResBlock": Block(res_block, _examples)}
