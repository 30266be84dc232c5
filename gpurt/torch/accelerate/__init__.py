"""accelerate: chooses the modules of a model that gpurt will run."""

import abc
import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gpurt.torch import calls
from gpurt.torch.accelerate import attention, blocks, inspection, memo, norms, switching
from gpurt.torch.accelerate.switching import Switched

_VOLUMES = (nn.Conv3d, nn.ConvTranspose3d)
_CONVOLUTION = "runs gpurt's kernels, on a GPU only for shapes where PyTorch's are no faster"
_ATTENTION = "runs gpurt's attention in inference on Hopper, for long sequences where PyTorch's is no faster"
_SPECIAL_METHODS = ("__new__", "__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__slots__")


@dataclass(frozen=True)
class Report:
    """What ``accelerate`` did. Printing it lists every module that was changed or left.

    ``changed`` maps modules' names to how each was changed, and ``left`` maps names to why each was left as it was.
    """

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self)["_switched"] = weakref.WeakSet()  # A report must not keep its model's memory.

    def __getstate__(self) -> dict[str, Any]:
        return {"changed": self.changed, "left": self.left}

    def undo(self) -> None:
        """Switch the modules that this call changed back to their own classes.

        It raises ValueError on a copied or unpickled report.
        """
        if (switched := vars(self).get("_switched")) is None:
            raise ValueError("only the report that accelerate returned can undo it, and this is a copy")
        while switched:
            switching.switch_back(switched.pop())

    def __str__(self) -> str:
        lines = [f"gpurt changed {len(self.changed)} modules and left {len(self.left)}"]
        for verb, modules in (("changed", self.changed), ("left", self.left)):
            lines += [f"  {verb} {name or 'the model'}: {why}" for name, why in modules.items()]
        return "\n".join(lines)


def accelerate(model: Any) -> Report:
    """Switch a ``torch.nn.Module``, or each module of a diffusers pipeline, to gpurt's kernels, in place.

    It switches convolutions, group and instance norms with their activations, the blocks of known models, and the
    attention of diffusers' transformers. Parameters and the state dict stay as they are. On a GPU, a layer times both
    kernels when it first meets a size, and stays on PyTorch's if that is faster.

    The result names the modules that were changed or left, and its ``undo()`` switches them back. It raises TypeError
    if ``model`` is neither a module nor a pipeline.
    """
    report, modules = Report(), _named_modules(model)
    stock = [each for each in modules.values() if not isinstance(each, Switched)]
    memo.forget(modules.values())
    try:
        _switch_layers(modules, report)
        _switch_blocks(modules, report)
        _switch_containers(modules, report)
        _switch_attention(modules, report)
    finally:
        vars(report)["_switched"].update(each for each in stock if isinstance(each, Switched))
    return report


def _named_modules(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(f"accelerate takes a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}")
    seen: set[nn.Module] = set()
    roots = {name: each for name, each in components.items() if isinstance(each, nn.Module)}
    return {name: each for prefix, root in roots.items() for name, each in root.named_modules(seen, prefix)}


def _try(name: str, module: nn.Module, how: str, report: Report) -> None:
    if reason := _refusal(module):
        report.left[name] = reason
    else:
        switching.switch(module)
        report.changed[name] = how


def _refusal(module: nn.Module) -> str | None:
    if isinstance(module, Switched):
        return "is switched already"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run the model once, and then accelerate it"
    if not _can_derive(switching.stock_class(module)):
        return "has a class from which gpurt cannot derive another"
    if not switching.would_run(module):
        return "has had its forward replaced; accelerate the model before whatever did that"
    dtype = next((each.dtype for each in module.parameters()), torch.float32)
    if dtype in calls.FLOATS or dtype.itemsize == 1:  # Weights that are stored in 8 bits are cast for each call.
        return None
    return f"is {dtype}, and gpurt's kernels take bfloat16, float16 and float32"


def _switch_layers(modules: dict[str, nn.Module], report: Report) -> None:
    for name, module in modules.items():
        if isinstance(module, _VOLUMES) and not blocks.find(switching.stock_class(module)):
            _try(name, module, _CONVOLUTION, report)
        elif isinstance(module, torch.jit.ScriptModule) and "Conv" in getattr(module, "original_name", ""):
            report.left[name] = "is compiled by TorchScript"
    for name, module in modules.items():
        if isinstance(module, Switched):
            continue
        if norms.is_plain_norm(module):
            _try(name, module, "runs gpurt's group_norm, with the activation after it where that is known", report)
        elif switching.stock_class(module) is nn.BatchNorm3d:
            _try(name, module, "sees its input as images, for which PyTorch has channels-last kernels", report)


def _switch_blocks(modules: dict[str, nn.Module], report: Report) -> None:
    """Inner blocks come first, since a container's proof runs them."""
    for name, module in reversed(modules.items()):
        if not (block := blocks.find(switching.stock_class(module))):
            continue
        _try(name, module, "is replaced by fused kernels" if block.forward else "keeps its channels last", report)
        if name in report.changed and (reason := blocks.refusal(module)):
            switching.switch_back(module)
            del report.changed[name]
            report.left[name] = reason


def _switch_containers(modules: dict[str, nn.Module], report: Report) -> None:
    """Switch containers, which run as before but can open regions. A ``Conv2d`` gains only inside one."""
    for module in reversed(modules.values()):
        stock = switching.stock_class(module)
        if isinstance(module, Switched) or blocks.find(stock) or not inspection.may_take_any_order(stock):
            continue
        if attention.is_layer(stock):  # Its switched class serves another purpose.
            continue
        switched = (type(each) for each in module.modules() if isinstance(each, Switched))
        has_switched = not all(map(attention.is_layer, switched))  # Attention needs no region round it.
        if has_switched and _can_derive(stock) and _is_traceable(stock) and switching.would_run(module):
            switching.switch(module)
    inside = {each for module in modules.values() if isinstance(module, Switched) for each in module.modules()}
    for name, module in modules.items():
        if switching.stock_class(module) is nn.Conv2d and module in inside and not isinstance(module, Switched):
            _try(name, module, _CONVOLUTION, report)


def _switch_attention(modules: dict[str, nn.Module], report: Report) -> None:
    transformers = [each for each in modules.values() if attention.is_transformer(switching.stock_class(each))]
    inside = {each for transformer in transformers for each in transformer.modules()}
    for name, module in modules.items():
        if module not in inside or not attention.is_layer(switching.stock_class(module)):
            continue
        if reason := attention.refusal(module):
            report.left[name] = reason
        else:
            _try(name, module, _ATTENTION, report)


def _is_traceable(stock: type[nn.Module]) -> bool:
    """torch.fx rewrites the code of a forward that has more than positional parameters, and would break an override."""
    code = stock.forward.__code__
    return not code.co_kwonlyargcount and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)


def _can_derive(stock: type[nn.Module]) -> bool:
    """Whether a derived class is known to behave, be copied and be pickled as it does."""
    own = [each for each in stock.__mro__ if each not in nn.Module.__mro__]
    is_special = any(name in vars(each) for each in own for name in _SPECIAL_METHODS)
    return type(stock) in (type, abc.ABCMeta) and not is_special and inspect.isfunction(stock.forward)
