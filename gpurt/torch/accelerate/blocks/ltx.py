"""The blocks of diffusers' AutoencoderKLLTXVideo, in its 0.9.0 and 0.9.5 configurations."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.blocks import copies, steps
from gpurt.torch.accelerate.blocks.block import ANY_CLIP, Block, Draw, clips, frame_size, in_channels

# From this many input pixels, the share of an upsampler's filters that makes one place in each box fills a GPU.
SLICED_PIXELS = 1 << 15


def _convolve(causal: Any, x: Tensor, residual: Tensor | None = None, **options: Any) -> Tensor:
    layer, frames = causal.conv, causal.kernel_size[0] - 1
    if layer.padding[0] != 0:
        return steps.as_stock(causal, x, residual=residual)
    padding = (frames, 0) if causal.is_causal else frames // 2, *layer.padding[1:]
    modes = "replicate", layer.padding_mode, layer.padding_mode
    return fused.convolve(layer, x, padding=padding, padding_mode=modes, residual=residual, **options)


def _norm(norm: Any, x: Tensor, activation: nn.Module, reader: Any, modulation: tuple[Tensor, ...]) -> Tensor:
    options: dict[str, Any] = {"dtype": steps.compute_dtype(reader.conv, x)}
    if modulation:
        options |= {"shift": modulation[0], "scale": 1 + modulation[1]}
    return steps.activated(
        functools.partial(fused.rms_norm, x, norm.weight, norm.bias, norm.eps, **options), activation
    )


def _modulations(table: Tensor, embedding: Tensor) -> tuple[Tensor, ...]:
    """The shift and the scale of each norm in turn."""
    return (embedding.unflatten(1, (len(table), -1)) + table[..., None, None, None]).unbind(1)


def _add_noise(x: Tensor, amounts: Tensor | None, causal: Any, generator: torch.Generator | None) -> Tensor:
    """All of the frames and samples share one image of noise, which is drawn in the convolution's type."""
    if amounts is None:
        return x
    noise = torch.randn(x.shape[3:], generator=generator, device=x.device, dtype=steps.compute_dtype(causal.conv, x))
    return copies.from_ndhwc(copies.to_ndhwc(x) + noise[..., None] * amounts.flatten())


def causal_conv(self: Any, hidden_states: Tensor) -> Tensor:
    return _convolve(self, hidden_states)


def resnet(self: Any, inputs: Tensor, temb: Any = None, generator: torch.Generator | None = None) -> Tensor:
    modulations = () if self.scale_shift_table is None else _modulations(self.scale_shift_table, temb)
    shortcut = fused.channels_last(inputs)
    x = _convolve(self.conv1, _norm(self.norm1, shortcut, self.nonlinearity, self.conv1, modulations[:2]))
    x = _add_noise(x, self.per_channel_scale1, self.conv1, generator)
    x = self.dropout(_norm(self.norm2, x, self.nonlinearity, self.conv2, modulations[2:]))
    if self.norm3 is not None:
        shortcut = copies.from_ndhwc(self.norm3(copies.to_ndhwc(shortcut)))
    if self.conv_shortcut is not None:
        shortcut = _convolve(self.conv_shortcut, shortcut)
    x = _convolve(self.conv2, x, shortcut)
    return _add_noise(x, self.per_channel_scale2, self.conv2, generator)


def downsampler(self: Any, hidden_states: Tensor) -> Tensor:
    x = fused.channels_last(hidden_states)
    if self.stride[0] > 1:
        x = copies.join_frames(x[:, :, : self.stride[0] - 1], x)
    shortcut = copies.space_to_depth(x, self.stride, self.group_size)
    return copies.space_to_depth(_convolve(self.conv, x), self.stride) + shortcut


def upsampler(self: Any, hidden_states: Tensor) -> Tensor:
    x, dropped = fused.channels_last(hidden_states), self.stride[0] - 1
    result = _convolve_to_space(self.conv, x, self.stride)[:, :, dropped:]
    if not self.residual:
        return result
    # The shortcut has fewer channels, and is repeated along them.
    shortcut = copies.to_ndhwc(copies.depth_to_space(x, self.stride)[:, :, dropped:])
    total = copies.to_ndhwc(result).unflatten(-1, (-1, shortcut.shape[-1])) + shortcut[..., None, :]
    return copies.from_ndhwc(total.flatten(4))


def _convolve_to_space(causal: Any, x: Tensor, factors: tuple[int, int, int]) -> Tensor:
    """A convolution and then depth to space. A large result is written in its final order, with no copy."""
    layer, places = causal.conv, math.prod(factors)
    keeps_size = layer.stride == layer.dilation == (1, 1, 1) and layer.padding == (0, 1, 1)
    is_usual = keeps_size and layer.kernel_size == causal.kernel_size == (3, 3, 3) and layer.groups == 1
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.parameters()))
    if needs_gradient or not is_usual or x.numel() < SLICED_PIXELS * x.shape[1]:
        return copies.depth_to_space(_convolve(causal, x), factors)
    size = (extent * factor for extent, factor in zip(x.shape[2:], factors, strict=True))
    x = x.to(steps.compute_dtype(layer, x))
    result = copies.from_ndhwc(x.new_empty(len(x), *size, layer.out_channels // places))
    for place, corner in enumerate(itertools.product(*map(range, factors))):
        lattice = (slice(start, None, step) for start, step in zip(corner, factors, strict=True))
        _convolve(causal, x, out=result[:, :, *lattice], filters=slice(place, None, places))
    return result


def encoder(self: Any, hidden_states: Tensor) -> Tensor:
    patches = hidden_states
    for axis, extent in ((4, self.patch_size), (3, self.patch_size), (2, self.patch_size_t)):
        patches = patches.unflatten(axis, (-1, extent))
    # A patch becomes channels, with its width before its height.
    x = copies.from_ndhwc(patches.permute(0, 2, 4, 6, 1, 3, 7, 5).contiguous().flatten(4))
    for stage in (self.conv_in, *self.down_blocks, self.mid_block):
        x = stage(x)
    x = copies.to_ndhwc(self.conv_out(_norm(self.norm_out, x, self.conv_act, self.conv_out, ())))
    # The last channel is the log-variance of all the others.
    return copies.from_ndhwc(torch.cat([x, x[..., -1:].expand(-1, -1, -1, -1, x.shape[-1] - 2)], -1))


def decoder(self: Any, hidden_states: Tensor, temb: Any = None) -> Tensor:
    if self.timestep_scale_multiplier is not None:
        temb = temb * self.timestep_scale_multiplier
    x = self.conv_in(hidden_states)
    for stage in (self.mid_block, *self.up_blocks):
        x = stage(x, temb)
    modulation: tuple[Tensor, ...] = ()
    if self.time_embedder is not None:
        sizes = {"resolution": None, "aspect_ratio": None, "batch_size": len(x)}
        embedding = self.time_embedder(timestep=temb.flatten(), hidden_dtype=x.dtype, **sizes)
        modulation = _modulations(self.scale_shift_table, embedding.view(len(x), -1, 1, 1, 1))
    x = _norm(self.norm_out, x, self.conv_act, self.conv_out, modulation)
    patches = self.conv_out(x).unflatten(1, (-1, self.patch_size_t, self.patch_size, self.patch_size))
    # This one copy also gives the video the order in which it leaves the decoder.
    return patches.permute(0, 1, 5, 2, 6, 4, 7, 3).contiguous().flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _resnet_examples(block: Any, draw: Draw) -> Iterator[Any]:
    for batch, frames in ((1, 1), (2, 3)):
        table = block.scale_shift_table
        temb = None if table is None else draw(batch, table.numel(), 1, 1, 1)
        yield block(draw(batch, in_channels(block), frames, 2, 3), temb, torch.Generator().manual_seed(frames))


def _stage_examples(stage: Any, draw: Draw) -> Iterator[Any]:
    size = frame_size(stage) if hasattr(stage, "downsamplers") else (2, 3)
    yield stage(draw(2, in_channels(stage), 1, *size), draw(2))


def _encoder_examples(network: Any, draw: Draw) -> Iterator[Any]:
    patch, frames = network.patch_size, network.patch_size_t
    height, width = frame_size(network)
    yield network(draw(1, in_channels(network) // patch**2 // frames, frames, height * patch, width * patch))


BLOCKS = {
    "LTXVideoCausalConv3d": Block(causal_conv, ANY_CLIP),
    "LTXVideoResnetBlock3d": Block(resnet, _resnet_examples),
    "LTXVideoDownsampler3d": Block(downsampler, clips((1, 1), (2, 3))),
    "LTXVideoUpsampler3d": Block(upsampler, clips((1, 1), (2, 2))),
    "LTXVideoMidBlock3d": Block(None, _stage_examples),
    "LTXVideoDownBlock3D": Block(None, _stage_examples),
    "LTXVideo095DownBlock3D": Block(None, _stage_examples),
    "LTXVideoUpBlock3d": Block(None, _stage_examples),
    "LTXVideoEncoder3d": Block(encoder, _encoder_examples),
    "LTXVideoDecoder3d": Block(decoder, _stage_examples),
}
