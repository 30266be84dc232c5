"""accelerate: switches a model's convolutions, by giving each a class derived from its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from gpurt.torch import calls, convolutions, norms, races


@dataclass(frozen=True)
class Report:
    """What ``accelerate`` did, by the modules' names: how each was ``changed``, and why each was ``left``."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"gpurt changed {len(self.changed)} modules and left {len(self.left)}"]
        for verb, modules in (("changed", self.changed), ("left", self.left)):
            lines += [f"  {verb} {name or 'the model'}: {why}" for name, why in modules.items()]
        return "\n".join(lines)


def accelerate(model: nn.Module) -> Report:
    """Switch the model's ``Conv3d`` and ``ConvTranspose3d`` layers to gpurt, in place. Its parameters are untouched.

    On a GPU, a layer times both kernels when it first meets a shape, and stays on PyTorch's if that is faster.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    report, modules = Report(), dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            if reason := _refusal(module):
                report.left[name] = reason
            else:
                _switch(module)
                report.changed[name] = "runs gpurt's kernels, on a GPU only for shapes where PyTorch's are no faster"
        elif isinstance(module, torch.jit.ScriptModule) and "Conv" in getattr(module, "original_name", ""):
            report.left[name] = "is compiled by TorchScript"
    for name, module in modules.items():
        if report.changed and (how := norms.HOW.get(type(module))) and "forward" not in vars(module):
            _switch(module)
            report.changed[name] = how
    return report


def _refusal(module: nn.Module) -> str | None:
    if isinstance(module, _Switched):
        return "is switched already"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run the model once, and then accelerate it"
    if "forward" in vars(module):
        return "has had its forward replaced; accelerate the model before whatever did that"
    dtype = next((each.dtype for each in module.parameters()), torch.float32)
    return None if dtype in calls.FLOATS else f"is {dtype}, and gpurt's conv3d takes bfloat16, float16 and float32"


def _switch(module: nn.Module) -> None:
    if parametrize.is_parametrized(module):  # its class is its own, and must stay the outermost
        type(module).__bases__ = (_switched(type(module).__bases__[0]),)
    else:
        module.__class__ = _switched(type(module))  # type: ignore[arg-type]


class _Switched:
    _stock: type[nn.Module]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by its name."""
        if parametrize.is_parametrized(self):  # type: ignore[arg-type]
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return _blank, (self._stock,), self.__getstate__()


def _blank(stock: Any) -> nn.Module:
    return object.__new__(_switched(stock))


@functools.cache
def _switched(stock: Any) -> type[nn.Module]:
    def redirected(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return stock.forward(self, *args, **kwargs)

    methods: dict[str, Any]
    if stock in norms.HOW:
        methods = norms.methods(stock)
    elif stock.forward is nn.Conv3d.forward and stock._conv_forward is nn.Conv3d._conv_forward:
        methods = {"_conv_forward": _conv_forward}
    else:  # it may reach the convolution by any route, so the call itself is caught
        methods = {"forward": functools.wraps(stock.forward)(redirected)}
    return type(stock.__name__, (_Switched, stock), {"_stock": stock, "__module__": stock.__module__, **methods})


def _conv_forward(self: nn.Conv3d, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    options = self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def ours(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode in ("zeros", "replicate"):
            return convolutions.convolve(x, w, bias, *options, channels_last=True)
        x = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
        return convolutions.convolve(x, w, bias, self.stride, 0, self.dilation, self.groups, channels_last=True)

    return races.run(ours, functools.partial(nn.Conv3d._conv_forward, self), (input, weight, bias), options)


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv3d:
            return _redirect(convolutions.convolve, func, *args, **(kwargs or {}))
        if func is torch.conv_transpose3d:
            return _redirect(convolutions.convolve_transposed, func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _redirect(
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *options: Any,
    **named: Any,
) -> Tensor:
    return races.run(
        lambda x, w, bias: ours(x, w, bias, *options, **named, channels_last=True),
        lambda x, w, bias: theirs(x, w, bias, *options, **named),
        (input, weight, bias),
        (ours, *(tuple(each) if isinstance(each, list) else each for each in (*options, *named, *named.values()))),
    )
