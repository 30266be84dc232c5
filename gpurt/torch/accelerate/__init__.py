"""accelerate: chooses the layers of a model that gpurt will run."""

from dataclasses import dataclass, field

import torch
from torch import nn

from gpurt.torch import calls
from gpurt.torch.accelerate import norms, switching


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
    The Report names the modules that were changed or left. It raises TypeError if ``model`` is not a Module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    report, modules = Report(), dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            if reason := _refusal(module):
                report.left[name] = reason
            else:
                switching.switch(module)
                report.changed[name] = "runs gpurt's kernels, on a GPU only for shapes where PyTorch's are no faster"
        elif isinstance(module, torch.jit.ScriptModule) and "Conv" in getattr(module, "original_name", ""):
            report.left[name] = "is compiled by TorchScript"
    for name, module in modules.items():
        if report.changed and (how := norms.HOW.get(type(module))) and "forward" not in vars(module):
            switching.switch(module)
            report.changed[name] = how
    return report


def _refusal(module: nn.Module) -> str | None:
    if isinstance(module, switching.Switched):
        return "is switched already"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy; run the model once, and then accelerate it"
    if "forward" in vars(module):
        return "has had its forward replaced; accelerate the model before whatever did that"
    dtype = next((each.dtype for each in module.parameters()), torch.float32)
    return None if dtype in calls.FLOATS else f"is {dtype}, and gpurt's conv3d takes bfloat16, float16 and float32"
