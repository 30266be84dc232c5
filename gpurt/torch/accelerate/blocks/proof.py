"""Proves that a replacement equals its block, by running both on a twin. The libraries change, and users patch them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpurt.torch.accelerate import regions
from gpurt.torch.accelerate.blocks import copies, twins
from gpurt.torch.accelerate.blocks.block import Block
from gpurt.torch.accelerate.switching import stock_class

# It is relative to a tensor's largest value. Both sides are float32, and differ only in the order of their sums.
_TOLERANCE = 2e-4


def refusal(module: nn.Module, block: Block) -> str | None:
    if reason := _unknown_code(module):
        return reason
    if block.forward and _parameters(block.forward) != _parameters(stock_class(module).forward):
        return "takes other arguments than the block that gpurt knows"
    try:
        with _isolated():
            twin = twins.build(module, torch.Generator().manual_seed(0))
            with regions.stock():
                expected = _results(twin, block, is_last=False)
            with regions.proving():
                found = _results(twin, block, is_last=True)
    except Exception as error:
        summary = str(error).partition("\n")[0]
        return f"could not be checked against gpurt's version of it ({type(error).__name__}: {summary})"
    return None if _agree(found, expected) else "gives other results than gpurt's version of it"


def _unknown_code(module: nn.Module) -> str | None:
    """Another package's code, such as an adapter's, may act only in states that no example reaches."""
    known = "torch.nn.", stock_class(module).__module__.partition(".")[0] + "."
    for name, each in module.named_modules():
        kind = stock_class(each)
        if not kind.__module__.startswith(known):
            return f"holds {name}, whose class {kind.__name__} gpurt does not know"
        if not str(getattr(kind.forward, "__module__", None)).startswith(known):
            return f"depends on {kind.__name__}.forward, which has been replaced"
    return None


def _parameters(forward: Callable[..., Any]) -> list[tuple[Any, ...]]:
    return [(each.name, each.kind, each.default) for each in inspect.signature(forward).parameters.values()]


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Compute in full float32 on the CPU, whatever the caller has set, and leave its random numbers as they were."""
    with contextlib.ExitStack() as stack:
        mkldnn: Any = torch.backends.mkldnn
        for op in (mkldnn.matmul, mkldnn.conv):
            if op.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, op, "fp32_precision", op.fp32_precision)
                op.fp32_precision = "ieee"
        with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            yield


def _results(twin: nn.Module, block: Block, is_last: bool) -> list[Any]:
    def draw(*shape: int) -> Tensor:
        x = torch.randn(shape, dtype=torch.float32)
        return copies.from_ndhwc(copies.to_ndhwc(x).contiguous()) if is_last and x.ndim == 5 else x

    torch.default_generator.manual_seed(0)  # Some blocks add noise.
    return list(block.examples(twin, draw))


def _agree(found: Any, expected: Any) -> bool:
    if type(found) is not type(expected):
        return False
    if isinstance(expected, Tensor):
        is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        return is_alike and bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(_agree(found[name], expected[name]) for name in expected)
    if isinstance(expected, tuple | list):
        return len(found) == len(expected) and all(map(_agree, found, expected))
    return bool(found == expected)
