"""Whole training steps through gpurt.torch, with the host's time in them."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import moe
from method import Contestant, Suite, Track, torch

if torch:
    import networks

    import gpurt.torch


def build(model: str, input: list[int], **options: Any) -> Any:
    if model == "unet":
        return networks.unet(channels=input[1], **options)
    return getattr(importlib.import_module("torchvision.models.video"), model)()


def _training_step(model: Any, x: Any, labels: Any) -> Callable[[], Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits.detach()

    return step


def _distance(expected: Any, got: Any) -> float:
    return float((got.float() - expected).norm() / expected.norm())


def _networks(track: Track, **workload: Any) -> dict[str, Contestant]:
    stock = build(**workload).to("cuda", memory_format=torch.channels_last_3d)
    x = torch.randn(workload["input"], device="cuda").contiguous(memory_format=torch.channels_last_3d)
    torch.backends.cudnn.benchmark = False
    with torch.no_grad():
        expected = stock(x)  # in float32
    torch.backends.cudnn.benchmark = True
    gpurt.torch.accelerate(ours := copy.deepcopy(stock))
    labels, error = (
        torch.randint_like(expected[:, 0], expected.shape[1], dtype=torch.int64),
        functools.partial(_distance, expected),
    )
    return {
        name: Contestant(_training_step(model, x, labels), error)
        for name, model in {"PyTorch": stock, "gpurt": ours}.items()
    }


def _experts(track: Track, trains: bool, **shape: Any) -> dict[str, Contestant]:
    gpurt.torch.register_transformers()
    operands = moe.layer(track, **shape)
    x, _, _, ids, weights = map(torch.from_dlpack, operands)
    x, weights = x.requires_grad_(trains), weights.requires_grad_(trains)

    def step(module: Any) -> Any:
        y = module(x, ids, weights)
        if trains:
            torch.autograd.grad(y, [x, weights, *module.parameters()], y.detach())
        return y.detach()

    modules = {
        name: moe.in_transformers(name, *operands[1:3]).requires_grad_(trains) for name in ("gpurt", "grouped_mm")
    }
    error = functools.partial(moe.error, *operands)
    return {name: Contestant(functools.partial(step, module), error) for name, module in modules.items()}


_WHOLE = {"clock": "both", "weighs": True, "rounds": 4}
SUITES = {}
if torch and importlib.util.find_spec("transformers"):
    for _key, _passes in (("experts", "forward"), ("experts-training", "forward and backward")):
        _contestants = functools.partial(_experts, trains=_key != "experts")
        SUITES[_key] = Suite(
            f"transformers' experts, {_passes}",
            "moe",
            _contestants,
            [("gpurt", "grouped_mm")],
            worst_error=1e-2,
            **_WHOLE,
        )
if torch and importlib.util.find_spec("torchvision"):
    SUITES["training"] = Suite(
        "a training step under autocast", "networks", _networks, [("gpurt", "PyTorch")], worst_error=6e-2, **_WHOLE
    )
