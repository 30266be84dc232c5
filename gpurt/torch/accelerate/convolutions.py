"""Runs a model's convolutions, on gpurt's kernels or PyTorch's."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gpurt.torch import calls
from gpurt.torch.accelerate import layer_tuning, orders, regions, switching
from gpurt.torch.accelerate.layer_tuning import Layer
from gpurt.torch.calls import INTERNALS
from gpurt.torch.ops import conv3d as ops
from gpurt.torch.ops.conv3d import Convolution

# The positional parameters and defaults of PyTorch's two functions, which ours share.
_DIRECT, _TRANSPOSED = (
    {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if each.kind < each.KEYWORD_ONLY
    }
    for function in (ops.conv3d, ops.conv_transpose3d)
)


def is_plain_convolution(module: nn.Module) -> bool:
    """Whether it computes what ``Conv3d`` or ``Conv2d`` does."""
    return _is_plain(switching.stock_class(module))


@functools.cache
def _is_plain(stock: type) -> bool:
    base, hook = nn.Conv3d if issubclass(stock, nn.Conv3d) else nn.Conv2d, INTERNALS.convolve
    return issubclass(stock, base) and all(
        getattr(stock, name) is getattr(base, name) for name in ("forward", hook) if name
    )


def through_hook(stock: Any) -> dict[str, Any]:
    """Overrides the method in which PyTorch's layers convolve, if this PyTorch has it."""
    if not (hook := INTERNALS.convolve):
        return {}
    own = getattr(stock, hook)

    def fast(self: Any, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        ours = functools.partial(_planar if w.ndim == 4 else ops.convolve, options=(options := _options(self)))
        return _as_layer(ours, functools.partial(own, self), (x, w, bias), options)

    def convolve(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_compiling():
            ours = functools.partial(ops.convolve, options=_options(self))
            return _in_graph(ours, functools.partial(own, self), (input, weight, bias), self.groups)
        return regions.run_layer(self, fast, own, input, weight, bias)

    return {hook: convolve}


def methods(stock: Any) -> dict[str, Any]:
    if _is_plain(stock) and INTERNALS.convolve:
        return through_hook(stock)

    # It may reach the convolution by any route, so the call itself is caught.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and regions.CURRENT.get() is regions.STOCK:
            return stock.forward(self, *args, **kwargs)
        with _Redirect(self):
            return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is not torch.conv3d and func is not torch.conv_transpose3d:
            return func(*args, **(kwargs or {}))
        defaults = _DIRECT if func is torch.conv3d else _TRANSPOSED
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}
        x, w, bias, *options = map(_hashable, given.values())
        if func is torch.conv3d:
            ours = functools.partial(ops.convolve, options=Convolution(*options))
        else:
            ours = functools.partial(ops.convolve_transposed, options=options)

        def theirs(*operands: Any) -> Tensor:
            return func(*operands, *options)

        if is_compiling():
            return _in_graph(ours, theirs, (x, w, bias), given["groups"])
        key = func, *options
        return regions.run_layer(
            self._layer, lambda _, *all: _as_layer(ours, theirs, all, key), lambda _, *all: theirs(*all), x, w, bias
        )


def _options(layer: Any) -> Convolution:
    """A ``Conv2d`` is a ``Conv3d`` whose filter is one frame deep."""
    stride, padding, dilation = layer.stride, layer.padding, layer.dilation
    if isinstance(layer, nn.Conv2d):
        stride, dilation = (1, *_pair(stride)), (1, *_pair(dilation))
        padding = padding if isinstance(padding, str) else (0, *_pair(padding))
    return Convolution(_hashable(stride), _hashable(padding), _hashable(dilation), layer.groups, layer.padding_mode)


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value) * (2 // len(value))


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _planar(x: Tensor, w: Tensor, bias: Tensor | None, options: Convolution, last: bool) -> Tensor:
    y = ops.convolve(x.unsqueeze(2), w.unsqueeze(2), bias, options, last)
    return INTERNALS.untracked_view(y, (*y.shape[:2], *y.shape[3:]))


def _fits(x: Tensor, w: Tensor) -> bool:
    return x.ndim == w.ndim and calls.autocast_type(x) is calls.autocast_type(w)


def _as_layer(ours: Layer, theirs: Layer, operands: Any, options: Any) -> Tensor:
    """``ours`` also takes ``last``, the order of its result."""
    region, (x, w, bias) = regions.current(), operands
    if not regions.is_plain(w) or not _fits(x, w):
        return theirs(*operands)
    region.is_last = region.is_last or orders.is_last(w)
    if region.is_last and x.is_cpu:  # There PyTorch's order depends on which of its kernels takes the shape.
        with torch.no_grad():
            region.is_last = orders.is_last(theirs(x, w, bias))
    if not (last := region.is_last or not region.is_exact) and w.ndim == 4:
        return theirs(*operands)
    guess = functools.partial(_is_likely_faster, x, w, x.shape[1] // max(w.shape[1], 1))
    return layer_tuning.run(functools.partial(ours, last=last), theirs, operands, (options, w.shape, last), guess)


def _in_graph(ours: Layer, theirs: Layer, operands: Any, groups: int) -> Tensor:
    """Under ``torch.compile``, which fuses the changes of order with the layers beside them."""
    x, w, bias = operands
    given = [x, w] if bias is None else [x, w, bias]
    if regions.is_recording() or not layer_tuning.can_serve(given) or not _fits(x, w) or w.ndim != 5:
        return theirs(*operands)
    if x.is_cuda and not _is_likely_faster(x, w, groups):
        return theirs(*operands)
    y = ours(x.contiguous(memory_format=torch.channels_last_3d), w, bias, last=True)
    return y if orders.is_last(x) or orders.is_last(w) else y.contiguous()


def _is_likely_faster(x: Tensor, w: Tensor, groups: int) -> bool:
    """The rule for when nothing may be timed: gpurt runs if its Hopper kernels serve."""
    on_hopper = not torch.version.hip and torch.cuda.get_device_properties(x.device).major == 9
    is_depthwise = groups > 1 and w.shape[1] == 1
    return on_hopper and calls.autocast_type(x) is not torch.float32 and not is_depthwise


def convolve(
    layer: Any,
    x: Tensor,
    *,
    padding: Any = None,
    padding_mode: Any = None,
    upsample: Any = 1,
    history: Tensor | None = None,
    residual: Tensor | None = None,
    filters: slice | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The layer with what a block puts round it, channels-last. A ``Conv2d`` is applied to each frame.

    ``padding`` and ``padding_mode`` replace the layer's. ``out`` takes some of its ``filters``, without gradients.
    """
    w, bias, options = layer.weight, layer.bias, _options(layer)
    region = regions.current()
    region.is_last = region.is_last or (regions.is_plain(w) and orders.is_last(w))
    if residual is not None and residual.dtype is not calls.autocast_type(x):  # PyTorch would promote their sum.
        y = convolve(layer, x, padding=padding, padding_mode=padding_mode, upsample=upsample, history=history)
        return y + orders.channels_last(residual)
    options = options._replace(
        padding=options.padding if padding is None else _hashable(padding),
        padding_mode=_hashable(padding_mode) or options.padding_mode,
        upsample=_hashable(upsample),
    )
    w = w.unsqueeze(2) if w.ndim == 4 else w
    if filters:
        w, bias = w[filters], None if bias is None else bias[filters]

    def ours(x: Tensor, w: Tensor, bias: Any, history: Any, residual: Any) -> Tensor:
        return ops.convolve(x, w, bias, options, True, history, residual, out=out)

    def theirs(x: Tensor, w: Tensor, bias: Any, history: Any, residual: Any) -> Tensor:
        y = ops.in_pytorch(orders.channels_last(x), w, bias, options, history, residual)
        return orders.channels_last(y) if out is None else out.copy_(y)

    operands = x, w, bias, history, None if residual is None else orders.channels_last(residual)
    if not _fits(x, w):
        return theirs(*operands)
    key = options, w.shape, history is None, residual is None, out is None
    return layer_tuning.run(ours, theirs, operands, key, functools.partial(_is_likely_faster, x, w, layer.groups))
