"""Shrunken video autoencoders and U-Nets, from their own libraries. It skips its importer without diffusers."""

import copy

import pytest
from tensors import torch

import gpurt.torch as ops
from gpurt.torch.accelerate import blocks

diffusers = pytest.importorskip("diffusers", reason="needs diffusers, which --full installs")
nn = torch.nn

WAN = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, True]}
WAN_22 = WAN | {"dim_mult": [1, 1, 2, 2], "temperal_downsample": [False, True, True], "is_residual": True}
WAN_22 |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
GROUPED = {"block_out_channels": (8, 16, 16, 16), "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
LTX = {"latent_channels": 8, "patch_size": 2, "layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
LTX |= {"block_out_channels": (8, 16, 16, 16), "decoder_block_out_channels": (8, 16, 16, 16)}
LTX_095 = LTX | {
    "block_out_channels": (8, 16, 32, 64, 64),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True,) * 4,
    "decoder_block_out_channels": (16, 32, 64),
    "decoder_layers_per_block": (1,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "decoder_inject_noise": (False,) * 4,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
    "spatial_compression_ratio": 16,
    "temporal_compression_ratio": 8,
}
# The class, its configuration, and the shapes of a latent and a video.
AUTOENCODERS = {
    "wan": ("Wan", WAN | {"scale_factor_spatial": 4}, (4, 3, 4, 6), (3, 9, 16, 24)),
    "hunyuan": ("HunyuanVideo", GROUPED, (4, 3, 2, 3), (3, 9, 16, 24)),
    "cogvideo": ("CogVideoX", GROUPED, (4, 5, 2, 3), (3, 17, 16, 24)),
    "ltx": ("LTXVideo", LTX, (8, 2, 2, 3), (3, 9, 32, 48)),
    "wan_2.2": ("Wan", WAN_22, (4, 3, 2, 3), (3, 9, 32, 48)),
    "ltx_0.9.5": ("LTXVideo", LTX_095, (8, 2, 2, 3), (3, 9, 32, 48)),
    "ltx_noisy": ("LTXVideo", LTX_095 | {"decoder_inject_noise": (True,) * 4}, (8, 2, 2, 3), (3, 9, 32, 48)),
    "ltx_causal": ("LTXVideo", LTX | {"decoder_causal": True}, (8, 1, 2, 3), (3, 1, 32, 48)),
    "cogvideo_mish": ("CogVideoX", GROUPED | {"act_fn": "mish"}, (4, 4, 2, 3), (3, 16, 16, 24)),
}
FAMILIES, VERSIONS = list(AUTOENCODERS)[:4], list(AUTOENCODERS)[:6]


def shaken(model):
    """Norms start as ones and zeros, which would hide a weight that was left out."""
    for parameter in model.parameters():
        if parameter.ndim and parameter.numel() == len(parameter):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def autoencoder(name):
    kind, config, *_ = AUTOENCODERS[name]
    return shaken(getattr(diffusers, f"AutoencoderKL{kind}")(**config)).eval()


def segresnet(**options):
    nets = pytest.importorskip("monai.networks.nets", reason="needs monai, which --full installs")
    return shaken(nets.SegResNet(init_filters=8, in_channels=4, blocks_down=(1, 1), blocks_up=(1,), **options))


def nnunet():
    unet = pytest.importorskip("dynamic_network_architectures.architectures.unet", reason="--full installs it")
    norm = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    activation = {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
    return shaken(unet.PlainConvUNet(1, 2, (8, 16), nn.Conv3d, 3, (1, 2), 2, 3, 2, **norm, **activation))


def decode(model, latent):
    torch.manual_seed(1)
    if getattr(model.config, "timestep_conditioning", False):
        return model.decode(latent, torch.full((len(latent),), 0.002).to(latent)).sample
    return model.decode(latent).sample


def encode(model, video):
    return model.encode(video).latent_dist.parameters


def given(name, call, batch=1):
    return torch.randn(batch, *AUTOENCODERS[name][2 if call is decode else 3])


def accelerated(model):
    """A copy, in which every block that gpurt knows has been replaced."""
    known = {name for name, each in model.named_modules() if blocks.find(type(each))}
    report = ops.accelerate(model := copy.deepcopy(model))
    assert not {name: report.left.get(name) for name in known - set(report.changed)}
    return model
