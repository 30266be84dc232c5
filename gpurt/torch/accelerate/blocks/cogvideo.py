"""The blocks of diffusers' AutoencoderKLCogVideoX.

A video passes through in chunks. A block takes a ``conv_cache`` with the last frames that each of its causal
convolutions saw, nested by name, and returns the next one beside its result.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from gpurt.torch.accelerate import fused
from gpurt.torch.accelerate.blocks import copies, steps
from gpurt.torch.accelerate.blocks.block import ANY_CLIP, Block, Draw, frame_size, in_channels

Cache = dict[str, Any] | None
Cached = tuple[Tensor, Any]
# These layers look at one frame. The library caches their whole input and never reads it, so gpurt caches None.
_UNREAD = ("conv_y", "conv_b")


def _convolve(causal: Any, x: Tensor, history: Tensor | None, residual: Tensor | None = None) -> Cached:
    layer, frames = causal.conv, causal.time_kernel_size - 1
    if causal.pad_mode == "replicate" and steps.is_unpadded(layer):
        sides = fused.padding_pairs(causal.time_causal_padding)
        return fused.convolve(layer, x, padding=sides, padding_mode="replicate", residual=residual), None
    if causal.pad_mode == "replicate" or layer.padding[0] != 0:
        result, cache = steps.as_stock(causal, x, history)
        return result if residual is None else result + residual, cache
    if not frames:
        return fused.convolve(layer, x, residual=residual), None
    x = fused.channels_last(x)
    if history is not None:
        return fused.convolve(layer, x, history=history, residual=residual), copies.last_frames(x, frames, history)
    padding, modes = ((frames, 0), *layer.padding[1:]), ("replicate", layer.padding_mode, layer.padding_mode)
    result = fused.convolve(layer, x, padding=padding, padding_mode=modes, residual=residual)
    return result, copies.pick_frames(x, [max(index, 0) for index in range(x.shape[2] - frames, x.shape[2])])


def _conditioning(latent: Tensor, like: Tensor) -> Tensor:
    """The latent, enlarged only as far as the norm's kernel cannot enlarge it by repeating pixels.

    PyTorch finds a nearest neighbour in floating point, which is sure to be plain repetition only for a power of two.
    """
    frames, *size = (
        small if large % small == 0 and (large // small).bit_count() == 1 else large
        for small, large in zip(latent.shape[2:], like.shape[2:], strict=True)
    )
    depth = like.shape[2]
    if depth % 2 and depth not in (1, latent.shape[2]):  # The first frame stands alone.
        return copies.join_frames(_resize(latent[:, :, :1], 1, *size), _resize(latent[:, :, 1:], depth - 1, *size))
    return fused.channels_last(_resize(latent, frames, *size))


def _resize(x: Tensor, *size: int) -> Tensor:
    return x if x.shape[2:] == size else functional.interpolate(x, size)


def _spatial_norm(norm: Any, x: Tensor, latent: Tensor, activation: nn.Module | None) -> Cached:
    """Its convolutions are 1 x 1 x 1, so they commute with the enlargement, and run on the small conditioning."""
    scale, shift = (_convolve(layer, latent, None)[0] for layer in (norm.conv_y, norm.conv_b))
    options: dict[str, Any] = {"scale": scale, "shift": shift, "feeds_convolution": activation is not None}
    result = steps.activated(lambda name: fused.group_norm(norm.norm_layer, x, name, **options), activation)
    return result, dict.fromkeys(_UNREAD)


def causal_conv(self: Any, inputs: Tensor, conv_cache: Tensor | None = None) -> Cached:
    return _convolve(self, inputs, conv_cache)


def spatial_norm(self: Any, f: Tensor, zq: Tensor, conv_cache: Cache = None) -> Cached:
    return _spatial_norm(self, f, _conditioning(zq, f), None)


def resnet(
    self: Any, inputs: Tensor, temb: Tensor | None = None, zq: Tensor | None = None, conv_cache: Cache = None
) -> Cached:
    old, new = conv_cache or {}, {}
    latent = None if zq is None else _conditioning(zq, inputs)

    def norm(name: str, x: Tensor) -> Tensor:
        if latent is None:
            return steps.group_norm(getattr(self, name), x, self.nonlinearity)
        x, new[name] = _spatial_norm(getattr(self, name), x, latent, self.nonlinearity)
        return x

    shortcut = fused.channels_last(inputs)
    x, new["conv1"] = _convolve(self.conv1, norm("norm1", shortcut), old.get("conv1"))
    if temb is not None:
        x = copies.from_ndhwc(copies.to_ndhwc(x) + self.temb_proj(self.nonlinearity(temb))[:, None, None, None])
    x = self.dropout(norm("norm2", x))
    if self.in_channels != self.out_channels and self.use_conv_shortcut:
        shortcut, new["conv_shortcut"] = _convolve(self.conv_shortcut, shortcut, old.get("conv_shortcut"))
    elif self.in_channels != self.out_channels:
        shortcut = fused.convolve(self.conv_shortcut, shortcut)
    x, new["conv2"] = _convolve(self.conv2, x, old.get("conv2"), shortcut)
    return x, new


def upsample(self: Any, inputs: Tensor) -> Tensor:
    """The convolution sees each frame alone, so frames are doubled after it. An odd first frame stays single."""
    x, frames = fused.convolve(self.conv, inputs, upsample=(1, 2, 2)), inputs.shape[2]
    if not self.compress_time or frames == 1:
        return x
    return copies.pick_frames(x, [index // 2 for index in range(frames % 2, 2 * frames)])


def downsample(self: Any, x: Tensor) -> Tensor:
    if not steps.is_unpadded(self.conv):
        return steps.as_stock(self, x)
    if self.compress_time and x.shape[2] > 1:
        x, single = fused.channels_last(x), x.shape[2] % 2
        means = copies.from_ndhwc(copies.to_ndhwc(x[:, :, single:]).unflatten(1, (-1, 2)).mean(2))
        x = copies.join_frames(x[:, :, :1], means) if single else means
    return fused.convolve(self.conv, x, padding=(0, (0, 1), (0, 1)), padding_mode="zeros")


def encoder(self: Any, sample: Tensor, temb: Tensor | None = None, conv_cache: Cache = None) -> Cached:
    old, new = conv_cache or {}, {}
    x, new["conv_in"] = self.conv_in(sample, old.get("conv_in"))
    for name, stage in (*_numbered("down_block", self.down_blocks), ("mid_block", self.mid_block)):
        x, new[name] = stage(x, temb, None, old.get(name))
    x = steps.group_norm(self.norm_out, x, self.conv_act)
    x, new["conv_out"] = self.conv_out(x, old.get("conv_out"))
    return x, new


def decoder(self: Any, sample: Tensor, temb: Tensor | None = None, conv_cache: Cache = None) -> Cached:
    old, new, latent = conv_cache or {}, {}, fused.channels_last(sample)
    x, new["conv_in"] = self.conv_in(latent, old.get("conv_in"))
    for name, stage in (("mid_block", self.mid_block), *_numbered("up_block", self.up_blocks)):
        x, new[name] = stage(x, temb, latent, old.get(name))
    x, new["norm_out"] = _spatial_norm(self.norm_out, x, _conditioning(latent, x), self.conv_act)
    x, new["conv_out"] = self.conv_out(x, old.get("conv_out"))
    return x, new


def _numbered(name: str, stages: nn.ModuleList) -> list[tuple[str, nn.Module]]:
    return [(f"{name}_{index}", stage) for index, stage in enumerate(stages)]


def _read_part(cache: Any) -> Any:
    if not isinstance(cache, dict):
        return cache
    return {name: None if name in _UNREAD else _read_part(each) for name, each in cache.items()}


def _layer_examples(causal: Any, draw: Draw) -> Iterator[Any]:
    for batch, chunks in ((1, (1, 1)), (2, (3, 2))):
        cache = None
        for frames in chunks:
            result, cache = causal(draw(batch, in_channels(causal), frames, 2, 3), cache)
            yield result, cache if causal.time_kernel_size > 1 else None


def _norm_examples(norm: Any, draw: Draw) -> Iterator[Any]:
    cache = None
    for size, latent in (
        ((1, 2, 3), (1, 2, 3)),
        ((4, 4, 6), (2, 2, 3)),
        ((5, 5, 4), (3, 2, 1)),
        ((3, 2, 6), (3, 2, 2)),
    ):
        result, cache = norm(draw(2, norm.norm_layer.num_channels, *size), draw(2, in_channels(norm), *latent), cache)
        yield result, _read_part(cache)


def _block_examples(block: Any, draw: Draw) -> Iterator[Any]:
    first, cache = block.resnets[0] if hasattr(block, "resnets") else block, None
    for frames in (3, 2):
        x = draw(2, first.in_channels, frames, *frame_size(block))
        temb = draw(2, first.temb_proj.in_features) if hasattr(first, "temb_proj") else None
        latent = draw(2, in_channels(first.norm1), 2, 2, 1) if hasattr(first.norm1, "conv_y") else None
        result, cache = block(x, temb, latent, cache)
        yield result, _read_part(cache)


def _network_examples(network: Any, draw: Draw) -> Iterator[Any]:
    cache = None
    for _ in range(2):
        result, cache = network(draw(1, in_channels(network), 1, *frame_size(network)), None, cache)
        yield result, _read_part(cache)


BLOCKS = {
    "CogVideoXCausalConv3d": Block(causal_conv, _layer_examples),
    "CogVideoXSpatialNorm3D": Block(spatial_norm, _norm_examples),
    "CogVideoXResnetBlock3D": Block(resnet, _block_examples),
    "CogVideoXUpsample3D": Block(upsample, ANY_CLIP),
    "CogVideoXDownsample3D": Block(downsample, ANY_CLIP),
    "CogVideoXMidBlock3D": Block(None, _block_examples),
    "CogVideoXDownBlock3D": Block(None, _block_examples),
    "CogVideoXUpBlock3D": Block(None, _block_examples),
    "CogVideoXEncoder3D": Block(encoder, _network_examples),
    "CogVideoXDecoder3D": Block(decoder, _network_examples),
}
