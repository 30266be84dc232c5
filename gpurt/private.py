"""The private names of CPython, PyTorch, transformers and diffusers that gpurt uses. Each has a public fallback."""

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def environment() -> Mapping[bytes, bytes]:
    """The live environment. Every call reads two variables, and ``os.environ`` takes a microsecond for each."""
    return getattr(os.environ, "_data", os.environb)


def free_after_fork(lock: Any) -> None:
    """Free a lock that one of the parent's threads may hold. The fallback cannot free another thread's RLock."""
    if hasattr(lock, "_at_fork_reinit"):
        lock._at_fork_reinit()
    else:
        with contextlib.suppress(RuntimeError):
            lock.release()


def current_stream_getter(torch: Any) -> Callable[[int], int]:
    """A function from a GPU's index to the handle of PyTorch's current stream. The public one takes 20 times longer."""
    return _find(torch, "_C._cuda_getCurrentRawStream", lambda index: int(torch.cuda.current_stream(index).cuda_stream))


class TorchInternals:
    """What gpurt.torch needs of PyTorch beyond its public names."""

    def __init__(self, torch: Any) -> None:
        # These have no public query. Their fallback says yes, which sends a call by the slower and safer route.
        self.has_autocast = _find(torch, "_C._is_any_autocast_enabled", lambda: True)
        self.has_dispatch_mode = _find(torch, "_C._len_torch_dispatch_stack", lambda: True)
        self.has_transform = _find(torch, "_C._are_functorch_transforms_active", lambda: True)
        self.has_profiler = _find(torch, "_C._autograd._profiler_enabled", lambda: True)
        # A reshape that autograd does not treat as a view.
        self.untracked_view = _find(torch, "ops.aten._unsafe_view.default", torch.reshape)
        # The names of methods that a derived layer overrides, or None.
        self.convolve = "_conv_forward" if hasattr(torch.nn.Conv3d, "_conv_forward") else None
        self.check_rank = "_check_input_dim" if hasattr(torch.nn.BatchNorm3d, "_check_input_dim") else None
        self._forward_ad = torch.autograd.forward_ad
        self._hooks = _hook_getter(torch.nn.Identity(), "")
        self._global_hooks = _hook_getter(torch.nn.modules.module, "_global")
        self._modules = torch.nn.modules.module

    def has_hooks(self, module: Any) -> bool:
        """Whether calling it runs a hook of its own. The fallback says yes."""
        return not self._hooks or any(self._hooks(module))

    def has_global_hooks(self) -> bool:
        return not self._global_hooks or any(self._global_hooks(self._modules))

    def may_have_tangents(self, tensors: Iterable[Any]) -> bool:
        """Whether forward-mode differentiation could reach these tensors."""
        if (level := getattr(self._forward_ad, "_current_level", None)) is not None:
            return bool(level >= 0)
        return any(self._forward_ad.unpack_dual(each).tangent is not None for each in tensors)


def supports_sdpa(model: Any) -> bool:
    """Whether a transformers model takes sdpa's masks. The fallback says no, and every model takes eager's."""
    return bool(getattr(model, "_supports_sdpa", False))


def uses_attention_interface(model: Any) -> bool:
    """Whether a transformers model calls registered attention. The fallback asks if its module imports the registry."""
    if hasattr(model, "_can_set_attn_implementation"):
        return bool(model._can_set_attn_implementation())
    return hasattr(sys.modules.get(model.__module__), "ALL_ATTENTION_FUNCTIONS")


def causal_padding(layer: Any) -> tuple[int, ...] | None:
    """What diffusers' WanCausalConv3d gives to ``pad``. The fallback is None, and the layer then pads for itself."""
    return getattr(layer, "_padding", None)


def _hook_getter(holder: Any, prefix: str) -> Callable[[Any], tuple[Any, ...]] | None:
    names = [f"{prefix}_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")]
    return operator.attrgetter(*names) if all(hasattr(holder, name) for name in names) else None


def _find(module: Any, path: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(path)(module)  # type: ignore[no-any-return]
    return fallback
