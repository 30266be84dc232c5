"""Calls a switched module from code that gpurt does not know: opens a region, and restores PyTorch's orders."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurt.torch import calls
from gpurt.torch.accelerate import memo, orders, regions, tensors, trials
from gpurt.torch.accelerate.orders import Order
from gpurt.torch.accelerate.regions import Forward, Mode, Region
from gpurt.torch.calls import INTERNALS

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def run_layer(layer: nn.Module, fast: Forward, own: Forward, *operands: Any, part: Any = None) -> Any:
    """Call ``fast(layer, *operands)`` in the current region, or in one of its own. ``own`` is PyTorch's way."""
    if region := regions.CURRENT.get():
        return (own if region is regions.STOCK else fast)(layer, *operands)
    if not isinstance(x := operands[0], Tensor):
        return own(layer, *operands)
    if not tensors.is_plain(x):
        if not tensors.only_wraps(type(x)):
            return own(layer, *operands)
        return tensors.call_unwrapped(functools.partial(run_layer, layer, fast, own, part=part), type(x), operands, {})
    if memo.is_idle(key := memo.key(layer, part, (x,))):
        if part is None:
            memo.note_idle(layer, x)
        return own(layer, *operands)
    given = [each for each in operands if each is not None]
    if not all(map(tensors.is_plain, given)) or not _is_ordinary(given):
        return own(layer, *operands)
    if (wanted := _orders(layer, functools.partial(own, layer), operands, {}, key, given)) is None:
        return own(layer, *operands)
    region = Region(Mode.FAST, order := wanted[0] if wanted else orders.FIRST)
    result = region.call(fast, (layer, *operands), {})
    if region.saved_ms < 0:
        memo.IDLE[key] = True
    return orders.arranged(result, order) if wanted else result


class Body(NamedTuple):
    """The forward of a module that holds layers, or one ``part`` of it."""

    module: nn.Module
    fast: Forward
    own: Forward
    reached: Callable[[], list[nn.Module] | None]  # the modules that it calls, or None if it cannot be a region
    part: int = 0
    has_caches: bool = False  # If so, only the first of several results is an activation.

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run it in a new region, where that is safe and gains something."""
        arguments = *args, *kwargs.values()
        given = [each for each in arguments if isinstance(each, Tensor)]
        for each in given:
            if not tensors.is_plain(each):
                if tensors.only_wraps(type(each)) and self.reached():
                    return tensors.call_unwrapped(self.run, type(each), args, kwargs)
                return self.own(*args, **kwargs)
        if memo.is_idle(key := memo.key(self.module, self.part, arguments)):
            if not self.part and len(given) == len(arguments) == 1:
                memo.note_idle(self.module, given[0])
            return regions.call_idle(self.own, args, kwargs)
        if not (modules := self.reached()) or not _is_ordinary(given):
            return self._run_outside(key, args, kwargs)
        if key not in memo.TUNED and trials.can_time(given[0]):
            if trials.tune(self.module, self.fast, self.own, args, kwargs, given[0].device):
                memo.IDLE[key] = True
                return regions.call_idle(self.own, args, kwargs)
            memo.TUNED[key] = True
        if (wanted := _orders(self.module, self.own, args, kwargs, key, [*given, *_filters(modules)])) is None:
            return self.own(*args, **kwargs)
        return self._run_inside(given, wanted, args, kwargs)

    def _run_outside(self, key: memo.Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run it with no region, so that its children open their own. If they are all idle, so is it."""
        before = memo.busy_calls
        result = self.own(*args, **kwargs)
        if memo.busy_calls == before:
            memo.IDLE[key] = True
        return result

    def _run_inside(self, given: list[Tensor], wanted: list[Order], args: Any, kwargs: Any) -> Any:
        for each in given:
            if each.grad_fn and torch.is_grad_enabled():  # Its gradient goes on to code that gpurt does not know.
                each.register_hook(functools.partial(_arranged_gradient, orders.of(each)))
        result = Region(Mode.FAST).call(self.fast, args, kwargs)
        if self.has_caches and type(result) is tuple:
            return _restored(result[0], wanted), *result[1:]
        return _restored(result, wanted)


def _is_ordinary(given: Sequence[Tensor]) -> bool:
    if not given or calls.is_transformed(*given):
        return False
    return all((each.is_cuda or each.is_cpu) and each.numel() for each in given)


def _filters(modules: list[nn.Module]) -> list[Tensor]:
    """Reading a parametrized weight would compute it, so its parameters stand for it."""
    kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, _CONVOLUTIONS)}
    found: list[Tensor] = []
    for layer in [each for each in modules if type(each) in kinds]:
        if (weight := INTERNALS.parameters(layer).get("weight")) is not None:
            found.append(weight)
        else:
            found += [layer.weight] if "weight" in vars(layer) else layer.parameters()  # type: ignore[list-item]
    return found


def _orders(
    module: nn.Module, own: Forward, args: Any, kwargs: Any, key: memo.Key, operands: list[Tensor]
) -> list[Order] | None:
    """The memory orders of PyTorch's results. The list is empty if all are usual, and None if unknown for now."""
    if not any(given := tuple(map(orders.of, operands))):
        return []
    x = operands[0]
    key = *key, given, x.is_cpu and x.shape  # On the CPU, the size decides which of PyTorch's kernels runs.
    if (found := memo.ORDERS.get(key)) is None and not trials.is_capturing(x):
        found = memo.ORDERS[key] = trials.observe_orders(module, own, args, kwargs, x.device)
    return found


def _restored(result: Any, wanted: list[Order]) -> Any:
    """A tensor that is returned twice stays one tensor."""
    (result, found), copies = tensors.gathered(result), {}
    for index, each in enumerate(found):
        if id(each) not in copies:
            copies[id(each)] = orders.arranged(each, wanted[index] if index < len(wanted) else orders.FIRST)
    return tensors.mapped(lambda each: copies[id(each)], result)


def _arranged_gradient(order: Order, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or calls.is_transformed(gradient) or INTERNALS.is_batched(gradient):
        return gradient
    return orders.arranged(gradient, order)
