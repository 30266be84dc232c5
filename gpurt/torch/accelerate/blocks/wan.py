"""The blocks of diffusers' AutoencoderKLWan, in its 2.1 form and its residual 2.2 form.

A video passes through in chunks. ``feat_cache`` lists the last frames that each causal convolution saw, in the order of
their calls, and ``feat_idx[0]`` counts those calls.
"""

# ruff: noqa: B006 (a replacement keeps the library's signature, and with it the default feat_idx=[0])

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpurt import private
from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.blocks import copies, steps
from gpurt.torch.accelerate.blocks.block import ANY_CLIP, Block, Draw, frame_size, in_channels

_CACHED_FRAMES = 2
# The cache's entry for a temporal upsampler that has seen only the first chunk, which it does not enlarge.
_SKIPPED = "Rep"
Cache = list[Any] | None


def _convolve(layer: Any, x: Tensor, history: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    padding, frames = private.causal_padding(layer), 0 if history is None else history.shape[2]
    if padding is None or not steps.is_unpadded(layer) or frames > padding[4]:
        return steps.as_stock(layer, x, history, residual=residual)
    (front, back), *plane = fused.padding_pairs(padding)
    sides = (front - frames, back), *plane
    history = None if history is None else history.to(x.device)
    return fused.convolve(layer, x, padding=sides, padding_mode="zeros", history=history, residual=residual)


def _next_slot(counter: list[int]) -> int:
    counter[0] += 1
    return counter[0] - 1


def _convolve_chunk(layer: Any, x: Tensor, cache: Cache, counter: list[int], residual: Tensor | None = None) -> Tensor:
    """Convolve after the cached frames, and cache the last ones. That may be x itself, so x must be a temporary."""
    if cache is None:
        return _convolve(layer, x, None, residual)
    history = cache[slot := _next_slot(counter)]
    result = _convolve(layer, x, history, residual)
    cache[slot] = x if x.shape[2] == _CACHED_FRAMES else copies.last_frames(x, _CACHED_FRAMES, history)
    return result


def _norm(norm: Any, x: Tensor, activation: nn.Module | None, reader: nn.Module) -> Tensor:
    """The library divides by the length of the channels, at least 1e-12, and then multiplies by their count's root."""
    channels, dtype = x.shape[1], steps.compute_dtype(reader, x)
    weight = norm.gamma.flatten()
    if norm.scale != channels**0.5:
        weight = weight * (norm.scale / channels**0.5)
    if isinstance(bias := norm.bias, float):
        bias = torch.full_like(weight, bias) if bias else None
    else:
        bias = bias.flatten()
    eps = 1e-24 / channels
    return steps.activated(lambda name: fused.rms_norm(x, weight, bias, eps, name, dtype=dtype), activation)


def causal_conv(self: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    return _convolve(self, x, cache_x)


def residual_block(self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0]) -> Tensor:
    x = fused.channels_last(x)
    shortcut = self.conv_shortcut(x)
    x = _convolve_chunk(self.conv1, _norm(self.norm1, x, self.nonlinearity, self.conv1), feat_cache, feat_idx)
    x = self.dropout(_norm(self.norm2, x, self.nonlinearity, self.conv2))
    return _convolve_chunk(self.conv2, x, feat_cache, feat_idx, shortcut)


def attention(self: Any, x: Tensor) -> Tensor:
    """One head within each frame. With the channels last, a frame is already a sequence of pixels."""
    x = fused.channels_last(x)
    batch, channels, frames, height, width = x.shape
    projected = copies.to_ndhwc(fused.convolve(self.to_qkv, _norm(self.norm, x, None, self.to_qkv)))
    query, key, value = projected.reshape(batch * frames, 1, height * width, 3 * channels).chunk(3, -1)
    mixed = functional.scaled_dot_product_attention(query, key, value).reshape(batch, frames, height, width, channels)
    return fused.convolve(self.proj, copies.from_ndhwc(mixed), residual=x)


def resample(self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0]) -> Tensor:
    return _resample(self, x, feat_cache, feat_idx)


def _resample(block: Any, x: Tensor, cache: Cache, counter: list[int], residual: Tensor | None = None) -> Tensor:
    x = fused.channels_last(x)
    if block.mode in ("upsample2d", "upsample3d"):
        enlarge, layer = block.resample
        if enlarge.mode in ("nearest", "nearest-exact") and enlarge.scale_factor in (2, (2, 2)):
            if block.mode == "upsample3d" and cache is not None:
                x = _double_frames(block.time_conv, x, cache, _next_slot(counter))
            return fused.convolve(layer, x, upsample=(1, 2, 2), residual=residual)
    elif block.mode in ("downsample2d", "downsample3d"):
        pad, layer = block.resample
        if isinstance(pad, nn.ZeroPad2d) and steps.is_unpadded(layer):
            padding = 0, *fused.padding_pairs(pad.padding)
            convolve = functools.partial(fused.convolve, padding=padding, padding_mode="zeros")
            if block.mode == "downsample2d" or cache is None:
                return convolve(layer, x, residual=residual)
            x = _halve_frames(block.time_conv, convolve(layer, x), cache, _next_slot(counter))
            return x if residual is None else x + residual
    return steps.as_stock(block, x, cache, counter, residual=residual)


def _double_frames(layer: Any, x: Tensor, cache: list[Any], slot: int) -> Tensor:
    """The convolution gives twice the channels, whose halves are two successive frames."""
    if cache[slot] is None:
        cache[slot] = _SKIPPED
        return x
    history = cache[slot] if isinstance(cache[slot], Tensor) else None
    halves = copies.to_ndhwc(_convolve(layer, x, history)).unflatten(-1, (2, -1))
    cache[slot] = copies.last_frames(x, _CACHED_FRAMES, torch.zeros_like(x[:, :, :1]) if history is None else history)
    return copies.from_ndhwc(halves.movedim(4, 2).contiguous().flatten(1, 2))


def _halve_frames(layer: Any, x: Tensor, cache: list[Any], slot: int) -> Tensor:
    earlier = cache[slot]
    cache[slot] = copies.last_frames(x, x.shape[2] if earlier is None else 1)
    if earlier is None:
        return x
    if private.causal_padding(layer) == (0,) * 6:
        return fused.convolve(layer, x, history=earlier[:, :, -1:])
    return layer(copies.join_frames(earlier[:, :, -1:], x))


def residual_down_block(self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0]) -> Tensor:
    source = x = fused.channels_last(x)
    for resnet in self.resnets:
        x = resnet(x, feat_cache, feat_idx)
    pool = self.avg_shortcut
    if missing := -source.shape[2] % pool.factor_t:
        source = copies.from_ndhwc(functional.pad(copies.to_ndhwc(source), (0, 0, 0, 0, 0, 0, missing, 0)))
    shortcut = copies.space_to_depth(source, (pool.factor_t, pool.factor_s, pool.factor_s), pool.group_size)
    return _resample_and_add(self.downsampler, x, feat_cache, feat_idx, shortcut)


def residual_up_block(
    self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0], first_chunk: bool = False
) -> Tensor:
    source = x = fused.channels_last(x)
    for resnet in self.resnets:
        x = resnet(x, feat_cache, feat_idx)
    if (spread := self.avg_shortcut) is None:
        return x if self.upsampler is None else self.upsampler(x, feat_cache, feat_idx)
    shortcut = copies.depth_to_space(source, (spread.factor_t, spread.factor_s, spread.factor_s), spread.repeats)
    shortcut = shortcut[:, :, spread.factor_t - 1 :] if first_chunk else shortcut
    return _resample_and_add(self.upsampler, x, feat_cache, feat_idx, shortcut)


def _resample_and_add(block: Any, x: Tensor, cache: Cache, counter: list[int], shortcut: Tensor) -> Tensor:
    """The sum goes in the convolution's epilogue, except in a first chunk, whose frames may have to broadcast."""
    if block is None:
        return x + shortcut
    if block.mode.endswith("3d") and (cache is None or cache[counter[0]] is None):
        return block(x, cache, counter) + shortcut
    return _resample(block, x, cache, counter, shortcut)


def encoder(self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0]) -> Tensor:
    x = _stem(self, x, feat_cache, feat_idx)
    for stage in (*self.down_blocks, self.mid_block):
        x = stage(x) if feat_cache is None else stage(x, feat_cache=feat_cache, feat_idx=feat_idx)
    x = _norm(self.norm_out, x, self.nonlinearity, self.conv_out)
    return _convolve_chunk(self.conv_out, x, feat_cache, feat_idx)


def decoder(
    self: Any, x: Tensor, feat_cache: Cache = None, feat_idx: list[int] = [0], first_chunk: bool = False
) -> Tensor:
    x = self.mid_block(_stem(self, x, feat_cache, feat_idx), feat_cache, feat_idx)
    for stage in self.up_blocks:
        x = stage(x, feat_cache, feat_idx, first_chunk)
    x = _norm(self.norm_out, x, self.nonlinearity, self.conv_out)
    return _convolve_chunk(self.conv_out, x, feat_cache, feat_idx)


def _stem(network: Any, x: Tensor, cache: Cache, counter: list[int]) -> Tensor:
    """The input is the caller's, so the cache takes a copy of it."""
    if cache is None:
        return _convolve(network.conv_in, x)
    history, x = cache[slot := _next_slot(counter)], fused.channels_last(x)
    cache[slot] = copies.last_frames(x, _CACHED_FRAMES, history)
    return _convolve(network.conv_in, x, history)


def _layer_examples(layer: Any, draw: Draw) -> Iterator[Any]:
    yield layer(draw(2, layer.in_channels, 3, 2, 3))
    for frames in (1, 2):
        yield layer(draw(1, layer.in_channels, 3, 2, 3), draw(1, layer.in_channels, frames, 2, 3))


def _chunks(batch: int, *chunks: int, is_told: bool = False) -> Any:
    """Examples of a frame with no cache, and of a video in chunks. Some blocks are told which chunk is the first."""

    def examples(block: Any, draw: Draw) -> Iterator[Any]:
        channels, size = block.dim if hasattr(block, "mode") else in_channels(block), frame_size(block)
        yield block(draw(1, channels, 1, *size), **({"first_chunk": True} if is_told else {}))
        cache = [None] * len(list(block.modules()))
        for index, frames in enumerate(chunks):
            counter, told = [0], {"first_chunk": index == 0} if is_told else {}
            yield block(draw(batch, channels, frames, *size), cache, counter, **told), list(cache), counter

    return examples


def _resample_examples(block: Any, draw: Draw) -> Iterator[Any]:
    yield from _chunks(2, 1, 2, 3)(block, draw)
    if block.mode != "downsample3d":
        yield from _chunks(1, 1, 1, 1)(block, draw)


BLOCKS = {
    "WanCausalConv3d": Block(causal_conv, _layer_examples),
    "WanResidualBlock": Block(residual_block, _chunks(2, 1, 1, 2, 3)),
    "WanAttentionBlock": Block(attention, ANY_CLIP),
    "WanResample": Block(resample, _resample_examples),
    "WanMidBlock": Block(None, _chunks(2, 1, 1)),
    "WanUpBlock": Block(None, _chunks(2, 1, 1)),
    "WanResidualDownBlock": Block(residual_down_block, _chunks(2, 1, 2)),
    "WanResidualUpBlock": Block(residual_up_block, _chunks(2, 1, 2, is_told=True)),
    "WanEncoder3d": Block(encoder, _chunks(1, 1, 4)),
    "WanDecoder3d": Block(decoder, _chunks(1, 1, 1, is_told=True)),
}
