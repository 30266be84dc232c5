"""Decodes random latents with a video autoencoder from diffusers, without and with gpurt, and prints both times.

    python examples/decode_video.py
    python examples/decode_video.py --pretrained Wan-AI/Wan2.1-T2V-1.3B-Diffusers --subfolder vae

By default it is Wan's, with random weights. Without a GPU the model and the video are tiny, and the times mean nothing.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import diffusers
import torch
from torch import Tensor

import gpurt.torch

TINY = {"base_dim": 8, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}


def timed_decode(vae: Any, latents: Tensor) -> tuple[Tensor, float]:
    """The video, and the milliseconds of a second call. The first one compiles and tunes."""
    timestep = [latents.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
    for _ in range(2):
        began = time.perf_counter()
        with torch.no_grad():
            video = vae.decode(latents, *timestep).sample
        if video.is_cuda:
            torch.cuda.synchronize()
        milliseconds = 1e3 * (time.perf_counter() - began)
    return video.float(), milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pretrained", metavar="PATH", help="a Wan, HunyuanVideo, CogVideoX or LTX autoencoder")
    parser.add_argument("--subfolder", help="its folder within a pipeline, which is usually vae")
    parser.add_argument("--latents", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"), help="their size")
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if arguments.pretrained:
        vae = diffusers.AutoModel.from_pretrained(
            arguments.pretrained, subfolder=arguments.subfolder, torch_dtype=dtype
        )
    else:
        with torch.device(device):
            vae = diffusers.AutoencoderKLWan(**{} if has_gpu else TINY).type(dtype)
    vae.to(device).eval()

    # The default size is 480 x 832 pixels, however much the model compresses them.
    compression = getattr(vae, "spatial_compression_ratio", 8)
    size = arguments.latents or ((5, 480 // compression, 832 // compression) if has_gpu else (2, 4, 4))
    channels = vae.config.get("z_dim") or vae.config.latent_channels
    latents = torch.randn(1, channels, *size, device=device, dtype=dtype)

    expected, before = timed_decode(vae, latents)
    gpurt.torch.accelerate(vae)
    video, after = timed_decode(vae, latents)

    frames, height, width = video.shape[2:]
    print(f"{type(vae).__name__} decoded {frames} frames of {height} x {width} on {device}")
    print(f"PyTorch: {before:.1f} ms")
    print(f"gpurt:   {after:.1f} ms, {before / after:.2f} times as fast")
    print(f"relative difference: {(video - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
