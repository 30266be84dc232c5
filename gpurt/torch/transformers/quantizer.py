"""Takes over the loading and saving of a quantized checkpoint when gpurt's experts are asked for."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import AutoHfQuantizer, HfQuantizer

import gpurt
from gpurt import private
from gpurt.torch.transformers import checkpoints, stacking
from gpurt.torch.transformers.checkpoints import unsupported
from gpurt.torch.transformers.quantized import QuantizedExperts, quantized_weights

_METHODS = "fp8", "mxfp4"


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Loads codes and scales as they are stored. transformers calls the first three methods in this order."""

    is_trainable = is_compileable = True  # Training is of adapters, since the quantized weights are frozen.
    # From this, newer versions of transformers learn to join the experts' scales as they join their weights.
    serialized_names: ClassVar = {"weight": ["weight", "weight_scale_inv"]}

    def preprocess_model(self, model: Any, **options: Any) -> None:
        super().preprocess_model(model, **options)
        self.pending: Any = model, checkpoints.read_headers(options["checkpoint_files"])

    def update_weight_conversions(self, conversions: list[Any], *others: Any) -> Any:
        """Make room for the quantized weights. Only now is it known which parameter each key is loaded into."""
        if self.pending:
            (model, entries), self.pending = self.pending, None
            block = getattr(self.quantization_config, "weight_block_size", None)
            checkpoints.prepare(model, entries, _renamer(model, conversions), block)
        stacking.keep_shapes(conversions)
        return super().update_weight_conversions(conversions, *others)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        for _, module, stored in quantized_weights(model):
            codes, scales = getattr(module, stored.codes), getattr(module, stored.scales)
            if stored.block and not codes.is_meta:  # Offloaded weights stay as they are stored.
                codes, scales = _for_device(codes.detach(), scales.detach())
            module.register_parameter(stored.codes, nn.Parameter(codes, requires_grad=False))
            module.register_parameter(stored.scales, nn.Parameter(scales, requires_grad=False))
        for module in model.modules():
            if isinstance(module, QuantizedExperts):
                module.prepack()
        return super().postprocess_model(model, **options)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Undo ``_for_device``, so that what is saved has the checkpoint's own types."""
        state = model.state_dict()
        for path, _, stored in quantized_weights(model):
            codes, scales = f"{path}.{stored.codes}", f"{path}.{stored.scales}"
            if state[codes].dtype is torch.float8_e4m3fnuz:  # The same bits mean twice as much in e4m3fn.
                state[codes], state[scales] = state[codes].view(torch.float8_e4m3fn), state[scales] / 2
            state[scales] = state[scales].to(stored.scale_type)
        return state, {}


def taking_over(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function by which ``from_pretrained`` chooses a quantizer."""

    @functools.wraps(choose)
    def choose_ours(config: Any, requested: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        configs = config, config.get_text_config(decoder=True)
        stored = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
        is_ours = "gpurt" in map(private.experts_implementation, configs)
        # bitsandbytes and its like quantize only linear layers as they load, and leave the experts to gpurt.
        is_on_load = requested and not stored and _method(requested) not in _METHODS
        if not is_ours or not (stored or requested) or is_on_load or _setting(requested or stored, "dequantize"):
            return choose(config, requested, device_map, *args, **kwargs)
        _check(config, stored, requested)
        config.quantization_config = AutoHfQuantizer.merge_quantization_configs(stored, requested)
        return Quantizer(config.quantization_config), config, device_map

    choose_ours.knows_gpurt = True  # type: ignore[attr-defined]
    return choose_ours


def refuse_late_switch(*args: Any, **kwargs: Any) -> None:
    raise unsupported("fp8 experts that transformers loaded for its own kernels; pass it to from_pretrained")


def _method(quantization: Any) -> Any:
    if _setting(quantization, "load_in_4bit") or _setting(quantization, "load_in_8bit"):  # Old ones name no method.
        return "bitsandbytes"
    return getattr(method := _setting(quantization, "quant_method"), "value", method)


def _check(config: Any, stored: Any, requested: Any) -> None:
    if (method := _method(stored or requested)) not in _METHODS:
        raise unsupported(f"{method} quantization; it loads fp8 and mxfp4")
    if not stored:
        raise unsupported(f"quantizing to {method} while loading; it loads checkpoints that are already quantized")
    if (expert_dtype := getattr(config.get_text_config(decoder=True), "expert_dtype", None)) not in (None, method):
        raise unsupported(f'{method} with expert_dtype="{expert_dtype}"')
    if (scheme := _setting(stored, "activation_scheme", "dynamic")).lower() != "dynamic":
        raise unsupported(f'{method} with activation_scheme="{scheme}"')
    if _setting(stored, "weight_block_size", ()) is None:
        raise unsupported(f"{method} with weight_block_size=None")
    if getattr(config, "distributed_config", None):
        raise unsupported(f"{method} with a distributed_config; use device_map")


def _setting(quantization: Any, name: str, default: Any = None) -> Any:
    """A quantization's configuration is a dictionary until transformers has parsed it."""
    return (quantization if isinstance(quantization, dict) else vars(quantization)).get(name, default)


def _renamer(model: Any, conversions: list[Any]) -> Callable[[str], str]:
    """A function from a checkpoint's key to the name of the parameter that transformers loads it into."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state = model.state_dict()

    def rename(key: str) -> str:
        renamed, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return renamed if renamed in state else key

    return rename


def _for_device(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """An fp8 weight in the types that its device reads without converting them in every call."""
    unscaled = gpurt.Scaled(codes, 1.0)  # Codes convert without regard to their scales, which all gain one factor.
    if not _prefers_fnuz(unscaled.device):
        return codes, scales.float()
    converted = unscaled.to("float8_e4m3fnuz")
    return from_dlpack(converted.data).clone(), scales.float() * from_dlpack(converted.scale)


def _prefers_fnuz(device: gpurt.Device) -> bool:
    return "float8_e4m3fnuz" in device.info.fp8_types
