"""Switches a layer to gpurt, by giving it a class that is derived from its own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from gpurt.torch.accelerate import layer_tuning, norms
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops.conv3d import conv3d, conv_transpose3d, convolve, convolve_transposed

# The parameters and defaults of PyTorch's two functions, which ours share.
_CONV3D, _TRANSPOSED = (
    {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for function in (conv3d, conv_transpose3d)
)


def switch(module: nn.Module) -> None:
    if parametrize.is_parametrized(module):  # Its class is its own, and must stay the outermost.
        type(module).__bases__ = (_switched(type(module).__bases__[0]),)
    else:
        module.__class__ = _switched(type(module))  # type: ignore[arg-type]


class Switched:
    _stock: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by its name."""
        if parametrize.is_parametrized(self):  # type: ignore[arg-type]
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return blank, (self._stock,), self.__getstate__()


def blank(stock: Any) -> nn.Module:
    """A switched layer with no state yet. Pickles name this function and its module."""
    return object.__new__(_switched(stock))


@functools.cache
def _switched(stock: Any) -> type[nn.Module]:
    def redirected(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return stock.forward(self, *args, **kwargs)

    methods: dict[str, Any]
    hook = INTERNALS.convolve
    if stock in norms.HOW:
        methods = norms.methods(stock)
    elif hook and stock.forward is nn.Conv3d.forward and getattr(stock, hook) is getattr(nn.Conv3d, hook):
        methods = {hook: _convolution(getattr(stock, hook))}
    else:  # It may reach the convolution by any route, so the call itself is caught.
        methods = {"forward": functools.wraps(stock.forward)(redirected)}
    return type(stock.__name__, (Switched, stock), {"_stock": stock, "__module__": stock.__module__, **methods})


def _convolution(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: nn.Conv3d, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        options, mode = (self.stride, self.padding, self.dilation, self.groups), self.padding_mode
        ours = functools.partial(convolve, options=options, last=True, mode=mode)
        return layer_tuning.run(ours, functools.partial(stock, self), (input, weight, bias), (*options, mode))

    return method


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is not torch.conv3d and func is not torch.conv_transpose3d:
            return func(*args, **(kwargs or {}))
        function, defaults = (convolve, _CONV3D) if func is torch.conv3d else (convolve_transposed, _TRANSPOSED)
        x, w, bias, *options = {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}.values()
        key = function, *(tuple(each) if isinstance(each, list) else each for each in options)
        ours = functools.partial(function, options=options, last=True)
        return layer_tuning.run(ours, lambda *operands: func(*operands, *options), (x, w, bias), key)
