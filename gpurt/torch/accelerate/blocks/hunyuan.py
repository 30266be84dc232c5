"""The blocks of diffusers' AutoencoderKLHunyuanVideo."""

from typing import Any

from torch import Tensor

from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.blocks import steps
from gpurt.torch.accelerate.blocks.block import ANY_CLIP, Block, clips


def _convolve(causal: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if not steps.is_unpadded(causal.conv):
        return steps.as_stock(causal, x, residual=residual)
    mode = "zeros" if causal.pad_mode == "constant" else causal.pad_mode
    padding = fused.padding_pairs(causal.time_causal_padding)
    return fused.convolve(causal.conv, x, padding=padding, padding_mode=mode, residual=residual)


def causal_conv(self: Any, hidden_states: Tensor) -> Tensor:
    return _convolve(self, hidden_states)


def upsample(self: Any, hidden_states: Tensor) -> Tensor:
    """The first frame is not repeated. Repeating it like the others gives some of its replicated padding."""
    causal, factors = self.conv, tuple(map(int, self.upsample_factor))
    (front, back), *sides = fused.padding_pairs(causal.time_causal_padding)
    front -= factors[0] - 1
    is_usual = causal.pad_mode == "replicate" and steps.is_unpadded(causal.conv)
    if not is_usual or front < 0 or factors != tuple(self.upsample_factor):
        return steps.as_stock(self, hidden_states)
    padding = (front, back), *sides
    return fused.convolve(causal.conv, hidden_states, padding=padding, padding_mode="replicate", upsample=factors)


def resnet(self: Any, hidden_states: Tensor) -> Tensor:
    shortcut = fused.channels_last(hidden_states)
    x = _convolve(self.conv1, steps.group_norm(self.norm1, shortcut, self.nonlinearity))
    x = self.dropout(steps.group_norm(self.norm2, x, self.nonlinearity))
    if self.conv_shortcut is not None:
        shortcut = _convolve(self.conv_shortcut, shortcut)
    return _convolve(self.conv2, x, shortcut)


def encoder(self: Any, hidden_states: Tensor) -> Tensor:
    return _through(self, [*self.down_blocks, self.mid_block], hidden_states)


def decoder(self: Any, hidden_states: Tensor) -> Tensor:
    return _through(self, [self.mid_block, *self.up_blocks], hidden_states)


def _through(network: Any, stages: list[Any], x: Tensor) -> Tensor:
    for stage in (network.conv_in, *stages):
        x = stage(x)
    x = steps.group_norm(network.conv_norm_out, x, network.conv_act)
    return network.conv_out(x)


_CONTAINER = Block(None, clips((2, 2)))
BLOCKS = {
    "HunyuanVideoCausalConv3d": Block(causal_conv, ANY_CLIP),
    "HunyuanVideoUpsampleCausal3D": Block(upsample, ANY_CLIP),
    "HunyuanVideoDownsampleCausal3D": _CONTAINER,
    "HunyuanVideoResnetBlockCausal3D": Block(resnet, ANY_CLIP),
    "HunyuanVideoMidBlock3D": _CONTAINER,
    "HunyuanVideoDownBlock3D": _CONTAINER,
    "HunyuanVideoUpBlock3D": _CONTAINER,
    "HunyuanVideoEncoder3D": Block(encoder, clips((1, 2))),
    "HunyuanVideoDecoder3D": Block(decoder, clips((1, 2))),
}
