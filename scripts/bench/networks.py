"""Builds the networks that workloads.toml names, with random weights."""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def build(model: str, **options: Any) -> nn.Module:
    """``model`` is the dotted name of a class or a function, in a library or in this module."""
    module, _, name = model.rpartition(".")
    return getattr(importlib.import_module(module), name)(**options)


def unet(norm: str, widths: list[int], channels: int, classes: int) -> nn.Module:
    """nnU-Net's design: two convolutions a level, strided going down and transposed coming up."""
    normalise = {"instance": functools.partial(nn.InstanceNorm3d, affine=True), "batch": nn.BatchNorm3d}[norm]

    def level(given: int, width: int, stride: int = 1) -> nn.Module:
        convolutions = nn.Conv3d(given, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)
        return nn.Sequential(
            *(part for each in convolutions for part in (each, normalise(width), nn.LeakyReLU(inplace=True)))
        )

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            steps = list(itertools.pairwise(widths))
            self.down = nn.ModuleList([level(channels, widths[0]), *(level(*step, 2) for step in steps)])
            self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(steps))
            self.merge = nn.ModuleList(level(2 * narrow, narrow) for narrow, _ in reversed(steps))
            self.head = nn.Conv3d(widths[0], classes, 1)

        def forward(self, x: Tensor) -> Tensor:
            skips = []
            for down in self.down:
                skips.append(x := down(x))
            skips.pop()
            for up, merge in zip(self.up, self.merge, strict=True):
                x = merge(torch.cat([up(x), skips.pop()], 1))
            return self.head(x)

    return UNet()


def nnunet(widths: list[int], channels: int, classes: int, residual_blocks: list[int] | None = None) -> nn.Module:
    """PlainConvUNet as nnU-Net configures it, or with each stage's ``residual_blocks``, ResidualEncoderUNet."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet

    if residual_blocks:
        kind = functools.partial(ResidualEncoderUNet, n_blocks_per_stage=residual_blocks, n_conv_per_stage_decoder=1)
    else:
        kind = functools.partial(PlainConvUNet, n_conv_per_stage=2, n_conv_per_stage_decoder=2)
    return kind(
        input_channels=channels,
        n_stages=len(widths),
        features_per_stage=widths,
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=[1] + [2] * (len(widths) - 1),
        num_classes=classes,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"eps": 1e-5, "affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


class DoubleConv(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv3d(given, width, 3, padding=1, bias=False), nn.GroupNorm(8, width)
        self.conv2, self.norm2 = nn.Conv3d(width, width, 3, padding=1, bias=False), nn.GroupNorm(8, width)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.silu(self.norm1(self.conv1(x)))
        return functional.silu(self.norm2(self.conv2(x)))


class GroupNormUNet(nn.Module):
    """A U-Net as people write their own: no library's blocks, and functions for all that has no weights."""

    def __init__(self, widths: list[int], channels: int, classes: int) -> None:
        super().__init__()
        steps = list(itertools.pairwise(widths))
        self.stem = DoubleConv(channels, widths[0])
        self.down = nn.ModuleList(DoubleConv(narrow, wide) for narrow, wide in steps)
        self.up = nn.ModuleList(DoubleConv(narrow + wide, narrow) for narrow, wide in reversed(steps))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(functional.max_pool3d(x, 2))
        for up in self.up:
            x = up(torch.cat([skips.pop(), functional.interpolate(x, scale_factor=2)], 1))
        return self.head(x)
