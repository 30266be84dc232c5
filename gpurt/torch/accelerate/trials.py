"""Runs that only find something out. They leave no trace in the model, its arguments or PyTorch's state."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.dispatch.ahead import compiling_ahead
from gpurt.torch.accelerate import orders, regions, tensors
from gpurt.torch.accelerate.orders import Order
from gpurt.torch.accelerate.regions import Forward, Mode, Region
from gpurt.torch.calls import INTERNALS


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def can_time(x: Tensor) -> bool:
    return x.is_cuda and not INTERNALS.has_dispatch_mode() and not is_capturing(x)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide a run from the parts of PyTorch that watch a forward pass."""
    with contextlib.ExitStack() as stack:
        # Autocast's cache would take a detached activation for a weight, and keep it.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # An enclosing checkpoint counts the tensors that are saved, and a selective one counts the ops.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(INTERNALS.without_dispatch_modes())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # Values are undefined while kernels compile.
        yield


def tune(module: nn.Module, fast: Forward, own: Forward, args: Any, kwargs: Any, device: torch.device) -> bool:
    """Run it once to compile its kernels together, and again to time its layers. Return whether gpurt loses.

    The layers' timings leave out the copies and the host's work between them. So unless the layers save more time than
    gpurt's whole pass takes, that pass is also timed against PyTorch's.
    """
    with contextlib.suppress(Exception):  # The real call raises it again, unless it came from the trial.
        for mode, ahead in ((Mode.COMPILING, compiling_ahead), (Mode.FAST, contextlib.nullcontext)):
            with ahead():
                _run(region := Region(mode), module, fast, args, kwargs, device)
            if region.saved_ms < 0:
                return True
        if 0 < region.saved_ms < math.inf:  # Otherwise no layer was timed.
            our_ms = wall_ms(Region(Mode.FAST), module, fast, args, kwargs, device)
            return region.saved_ms < our_ms and wall_ms(regions.STOCK, module, own, args, kwargs, device) < our_ms
    return False


def wall_ms(region: Region, module: nn.Module, forward: Forward, args: Any, kwargs: Any, device: torch.device) -> float:
    """The shorter of two passes, since the first may plan."""

    def timed(*args: Any, **kwargs: Any) -> float:
        (stream := torch.cuda.current_stream(device)).synchronize()
        began = time.perf_counter()
        forward(*args, **kwargs)
        stream.synchronize()
        return 1e3 * (time.perf_counter() - began)

    return min(_run(region, module, timed, args, kwargs, device) for _ in range(2))


def observe_orders(module: nn.Module, own: Forward, args: Any, kwargs: Any, device: torch.device) -> list[Order]:
    """The orders of PyTorch's results, which depend on the kernels that it chooses. There are none if it fails."""
    try:
        return list(map(orders.of, tensors.gathered(_run(regions.STOCK, module, own, args, kwargs, device))[1]))
    except torch.OutOfMemoryError:
        return []


def _run(region: Region, module: nn.Module, forward: Forward, args: Any, kwargs: Any, device: torch.device) -> Any:
    with unseen(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        buffers = [(each.data, each.detach().clone()) for each in module.buffers() if not each.is_meta]
        try:
            return region.call(
                forward, tuple(map(_own_copy, args)), {name: _own_copy(each) for name, each in kwargs.items()}
            )
        finally:
            for buffer, values in buffers:
                if not torch.equal(buffer, values):
                    buffer.copy_(values)


def _own_copy(argument: Any) -> Any:
    """A copy that the module may change. It may replace the tensors in a cache, but does not write to them."""
    if isinstance(argument, torch.Generator):
        return argument.clone_state()
    return argument.clone() if isinstance(argument, Tensor) else tensors.mapped(lambda tensor: tensor, argument)
