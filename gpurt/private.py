"""The private names of CPython, PyTorch, transformers and diffusers that gpurt uses. Each has a public fallback."""

import contextlib
import functools
import itertools
import operator
import os
import sys
import types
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


def forbid_reading(torch: Any, tensor: Any, message: str) -> bool:
    """Make every read of its storage raise. The fallback, which PyTorch's builds for the CPU take, says it cannot."""
    with contextlib.suppress(AttributeError):
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)
        return True
    return False


class TorchInternals:
    """What gpurt.torch needs of PyTorch beyond its public names."""

    def __init__(self, torch: Any) -> None:
        # These have no public query. Their fallback says yes, which sends a call by the slower and safer route.
        self.has_autocast = _find(torch, "_C._is_any_autocast_enabled", lambda: True)
        self.has_dispatch_mode = _find(torch, "_C._len_torch_dispatch_stack", lambda: True)
        self.has_transform = _find(torch, "_C._are_functorch_transforms_active", lambda: True)
        self.has_profiler = _find(torch, "_C._autograd._profiler_enabled", lambda: True)
        # Whether it is a batch of gradients from is_grads_batched. Without this, such a gradient is a TypeError.
        self.is_batched = _find(torch, "_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
        self.saved_tensor_hooks = _find(torch, "_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
        # The public attribute takes ten times longer.
        self.precision = _find(
            torch, "_C._get_fp32_precision_getter", lambda *_: torch.backends.cudnn.conv.fp32_precision
        )
        # A reshape that autograd does not treat as a view.
        self.untracked_view = _find(torch, "ops.aten._unsafe_view.default", torch.reshape)
        # The names of methods that a derived layer overrides, or None.
        self.convolve = "_conv_forward" if hasattr(torch.nn.Conv3d, "_conv_forward") else None
        self.check_rank = "_check_input_dim" if hasattr(torch.nn.BatchNorm3d, "_check_input_dim") else None
        # A module's own tables, by name.
        self.children = _table(torch, "_modules", lambda module: dict(module.named_children()))
        self.parameters = _table(torch, "_parameters", lambda module: dict(module.named_parameters(recurse=False)))
        # What dynamo calls for each new frame, or None. Without it, gpurt's own functions may be compiled one by one.
        self.frame_hook = _find(torch, "_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)
        # Without this, a dispatch mode also sees the ops of a trial run.
        self.without_dispatch_modes = _find(
            torch, "utils._python_dispatch._disable_current_modes", contextlib.nullcontext
        )
        self._torch = torch
        self._forward_ad = torch.autograd.forward_ad
        self._hooks = _hook_getter(torch.nn.Identity(), "")
        self._global_hooks = _hook_getter(torch.nn.modules.module, "_global")
        self._modules = torch.nn.modules.module

    def skip_frames(self, code: types.CodeType) -> None:
        """Have dynamo inline this code, but never compile it alone. Without that it retraces after a graph break."""
        with contextlib.suppress(AttributeError):
            frames = self._torch._C._dynamo.eval_frame
            actions = frames._FrameAction
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))

    def have_hooks(self, modules: Iterable[Any]) -> bool:
        """Whether calling any of them runs a hook of its own. The fallback says yes."""
        return not self._hooks or any(itertools.chain.from_iterable(map(self._hooks, modules)))

    def has_global_hooks(self) -> bool:
        return not self._global_hooks or any(self._global_hooks(self._modules))

    def may_have_tangents(self, tensors: Iterable[Any]) -> bool:
        """Whether forward-mode differentiation could reach these tensors."""
        if (level := getattr(self._forward_ad, "_current_level", None)) is not None:
            return bool(level >= 0)
        return any(self._forward_ad.unpack_dual(each).tangent is not None for each in tensors)


class ConversionHook:
    """A base for a module that has a say in what ``to``, ``cuda``, ``bfloat16`` and the like do to its tensors.

    Without the private method ``convert_tensor`` is never called, and gpurt's ops refuse any codes that were cast.
    """

    def convert_tensor(self, convert: Callable[[Any], Any], tensor: Any) -> Any:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        return super()._apply(functools.partial(self.convert_tensor, fn), recurse)  # type: ignore[misc]


def experts_implementation(config: Any) -> str | None:
    """What a transformers configuration asks for. The fallback is None, and transformers then loads as it would."""
    return getattr(config, "_experts_implementation", None)


def gate_of(experts: Any) -> Any:
    """The gate of a transformers module of experts, or of its class. The fallback is None, and nothing is fused."""
    return getattr(experts, "_apply_gate", None)


def has_own_gate(experts: Any) -> bool:
    """Whether this one module was given another gate than its class's."""
    return "_apply_gate" in experts.__dict__


def sharding_cache_keys(dtensor: Any) -> Any:
    """For each op, which arguments DTensor's cache of rules looks at. The fallback is None, and nothing is sharded."""
    with contextlib.suppress(AttributeError):
        return dtensor._op_dispatcher.sharding_propagator.op_to_schema_info
    return None


def supports_sdpa(model: Any) -> bool:
    """Whether a transformers model takes sdpa's masks. The fallback says no, and every model takes eager's."""
    return bool(getattr(model, "_supports_sdpa", False))


def uses_attention_interface(model: Any) -> bool:
    """Whether a transformers model calls registered attention. The fallback asks if its module imports the registry."""
    if hasattr(model, "_can_set_attn_implementation"):
        return bool(model._can_set_attn_implementation())
    return hasattr(sys.modules.get(model.__module__), "ALL_ATTENTION_FUNCTIONS")


def mask_recipe(function: Any) -> tuple[str | None, dict[str, Any]]:
    """The name and arguments of the function in transformers that made this mask function.

    The fallback is no name, and the mask is then dense.
    """
    if type(function) is not types.FunctionType or function.__globals__.get("__name__") != "transformers.masking_utils":
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".<locals>.")[0], {name: cell.cell_contents for name, cell in cells}


def causal_padding(layer: Any) -> tuple[int, ...] | None:
    """What diffusers' WanCausalConv3d gives to ``pad``. The fallback is None, and the layer then pads for itself."""
    return getattr(layer, "_padding", None)


def explicit_padding(layer: Any) -> list[int] | None:
    """What PyTorch's convolution gives to ``pad`` in a mode other than zeros. The fallback is None."""
    return getattr(layer, "_reversed_padding_repeated_twice", None)


def diffusers_hook_links(module: Any) -> list[Any]:
    """The objects through which diffusers' hooks call a module's forward. Without them, a hooked module is left."""
    return list(getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()))


def _table(torch: Any, name: str, fallback: Callable[[Any], dict[str, Any]]) -> Callable[[Any], dict[str, Any]]:
    return operator.attrgetter(name) if hasattr(torch.nn.Identity(), name) else fallback


def _hook_getter(holder: Any, prefix: str) -> Callable[[Any], tuple[Any, ...]] | None:
    names = [f"{prefix}_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")]
    return operator.attrgetter(*names) if all(hasattr(holder, name) for name in names) else None


def _find(module: Any, path: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(path)(module)  # type: ignore[no-any-return]
    return fallback
