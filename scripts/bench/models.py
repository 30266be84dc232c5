"""Whole video and 3-D models from their own libraries, before and after ``gpurt.torch.accelerate``."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from method import Contestant, Suite, Track, torch

from gpurt.cli import display

if torch:
    import networks

    import gpurt.torch

_LOSS_SCALE = 2.0**14  # Without one, a mean over millions of voxels has gradients that underflow in float16.
_TIMESTEP = 1 / 16  # It is exact in bfloat16, even when the model multiplies it by 1,000.


class Result(NamedTuple):
    output: Any
    gradients: Sequence[Any] = ()


class Inference(NamedTuple):
    """A call of one of an autoencoder's methods or parts."""

    call: str
    inputs: Sequence[Any]

    def entry(self, model: Any) -> Callable[..., Any]:
        return getattr(model, self.call)

    def run(self, model: Any, entry: Callable[..., Any]) -> Result:
        with torch.no_grad():
            output = entry(*self.inputs)
        if self.call == "encode":
            return Result(output.latent_dist.parameters)
        return Result(output.sample if self.call == "decode" else output)

    def in_float32(self) -> Inference:
        return self._replace(inputs=[each.float() for each in self.inputs])


class TrainingStep(NamedTuple):
    """Forward, cross entropy and backward. The model keeps no gradient afterwards."""

    x: Any
    labels: Any
    autocasts: bool = True

    def entry(self, model: Any) -> Callable[..., Any]:
        return model

    def run(self, model: Any, entry: Callable[..., Any]) -> Result:
        with torch.autocast(self.x.device.type, torch.float16, enabled=self.autocasts):
            logits = entry(self.x)
            loss = torch.nn.functional.cross_entropy(logits, self.labels)
        (loss * _LOSS_SCALE).backward()
        gradients = [each.grad for each in model.parameters()]
        model.zero_grad()
        return Result(logits.detach(), gradients)

    def in_float32(self) -> TrainingStep:
        return self._replace(autocasts=False)


def prepare(
    device: str,
    model: str,
    input: list[int],
    options: dict[str, Any] | None = None,
    call: str | None = None,
    dtype: str = "bfloat16",
    timestep: bool = False,
    classes: int = 3,
) -> tuple[Any, Inference | TrainingStep]:
    """A workload's model and its task, which is a training step unless it names a ``call``."""
    torch.manual_seed(0)
    with torch.device(device):
        network, x = networks.build(model, **options or {}), torch.randn(input)
        if not call:
            return network, TrainingStep(x, torch.randint(classes, (input[0], *input[2:])))
        inputs = [x, torch.full(input[:1], _TIMESTEP)] if timestep else [x]
    kind = getattr(torch, dtype)
    torch.nn.Module.to(network.eval(), kind)  # diffusers' own method warns of every cast.
    return network, Inference(call, [each.to(kind) for each in inputs])


def contestants(device: str, names: Sequence[str], **workload: Any) -> dict[str, Contestant]:
    model, task = prepare(device, **workload)
    with _exact_cudnn():
        exact = copy.deepcopy(model).float()
        expected = task.in_float32().run(exact, task.entry(exact))
    del exact
    torch.backends.cudnn.benchmark = True
    return {name: _contestant(name, model, task, expected) for name in names}


def _contestant(name: str, original: Any, task: Inference | TrainingStep, expected: Result) -> Contestant:
    """Each has its own copy of the model, and is charged for all that it still holds after its first call."""
    before = _allocated_mebibytes()
    model, began = copy.deepcopy(original), time.perf_counter()
    if name == "gpurt":
        gpurt.torch.accelerate(model)
    entry = task.entry(model)
    if name == "torch.compile":
        torch.compiler.reset()  # Earlier models would count towards its limit of recompilations.
        entry = torch.compile(entry)
    run = functools.partial(task.run, model, entry)
    run().output.sum().item()  # It waits for the device.
    display.line(f"{type(model).__name__}: {name}'s first call took {time.perf_counter() - began:.1f} s", "dim")
    return Contestant(run, functools.partial(_errors, expected), _allocated_mebibytes() - before)


def _errors(expected: Result, got: Result) -> dict[str, float]:
    errors = {"error": _distance([expected.output], [got.output])}
    if expected.gradients:
        errors["gradient error"] = _distance(expected.gradients, got.gradients)
    return errors


def _distance(expected: Sequence[Any], got: Sequence[Any]) -> float:
    """The relative error of all the tensors as one vector. A missing gradient counts as zero."""
    pairs = [
        (exact, 0 if mine is None else mine) for exact, mine in zip(expected, got, strict=True) if exact is not None
    ]
    error = math.hypot(*(float((exact - mine).norm()) for exact, mine in pairs))
    return error / math.hypot(*(float(exact.norm()) for exact, _ in pairs))


def _allocated_mebibytes() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / 2**20


@contextlib.contextmanager
def _exact_cudnn() -> Iterator[None]:
    """Without TF32, and without the time that autotuning takes."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.benchmark, cudnn.conv.fp32_precision = False, "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.conv.fp32_precision = before


def _suite(title: str, section: str, peers: Sequence[str] = ("PyTorch",), **options: Any) -> Suite:
    def on_track(track: Track, **workload: Any) -> dict[str, Contestant]:
        return contestants(f"cuda:{track.device.index}", [*peers, "gpurt"], **workload)

    # The table shows each error, so the limit only stops nonsense.
    method = {"worst_error": 0.5, "clock": "wall", "rounds": 6, "weighs": True, "outside_mean": ["wan_float32"]}
    return Suite(title, section, on_track, [("gpurt", peer) for peer in peers], **method, **options)


SUITES = {}
if torch and all(map(importlib.util.find_spec, ["diffusers", "monai", "dynamic_network_architectures"])):
    SUITES = {
        "models": _suite("whole models", "models"),
        "models-other": _suite("other configurations, encoders and U-Nets", "other_models"),
        "models-compiled": _suite("whole models", "models", ["PyTorch", "torch.compile"], only_on_request=True),
    }
