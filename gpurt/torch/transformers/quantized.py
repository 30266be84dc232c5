"""Layers whose weights stay in fp8 or MXFP4, under the names that their checkpoint gives them."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gpurt import private
from gpurt.operands import mxfp4
from gpurt.torch.factors import FactorLike
from gpurt.torch.ops.matmul import matmul
from gpurt.torch.ops.quantize import quantize
from gpurt.torch.transformers import prepacking

# Up to this many tokens, as in decoding, reading the weights takes the time, and quantizing would only add a launch.
MOST_UNQUANTIZED_TOKENS = 256
_TOKEN_BLOCK = 1, 128


class Format(NamedTuple):
    """How one weight is stored."""

    codes: str  # the names of its two parameters
    scales: str
    block: tuple[int, int] | None  # The extents along n and k that share an fp8 scale, or None for MXFP4.
    scale_type: torch.dtype  # in the checkpoint


class Quantized(private.ConversionHook, nn.Module):
    """What a layer gains when some of its weights are quantized. ``formats`` has an entry for each of those."""

    formats: dict[str, Format]

    def operand(self, name: str, is_transposed: bool = False) -> FactorLike:
        """A weight as [..., k, n]. An fp8 weight is stored that way if ``is_transposed``, and MXFP4 never is."""
        stored = self.formats[name]
        codes, scales = getattr(self, stored.codes), getattr(self, stored.scales)
        if stored.block is None:
            return codes, scales, mxfp4.PREPACKED_NAME if prepacking.is_prepacked(codes) else mxfp4.NAME
        block = (1,) * (codes.ndim - 2) + stored.block[::-1]
        return (codes, scales, block) if is_transposed else (codes.mT, scales.mT, block)

    def tokens(self, x: Tensor, *others: Tensor | None) -> FactorLike:
        """``x`` [t, k], in fp8 if this is a prefill with fp8 weights and neither it nor ``others`` need a gradient."""
        # A checkpointed layer in training runs first without gradients, and must give the same result again.
        if x.shape[0] <= MOST_UNQUANTIZED_TOKENS or x.dtype is not torch.bfloat16 or self.training:
            return x
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, *others)):
            return x
        stored = next(iter(self.formats.values()))
        if stored.block is None or stored.block[1] % _TOKEN_BLOCK[1]:  # No matrix unit takes such a product in fp8.
            return x
        return *quantize(x, getattr(self, stored.codes).dtype, block=_TOKEN_BLOCK), _TOKEN_BLOCK

    def convert_tensor(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Let codes and scales move between devices, but keep their types."""
        if any(tensor is getattr(self, name) for each in self.formats.values() for name in (each.codes, each.scales)):
            probe = convert(tensor.new_empty(0))
            if probe.dtype is not tensor.dtype:
                return tensor.to(probe.device)
        return convert(tensor)


class QuantizedLinear(Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        x = self.tokens(input.reshape(-1, self.in_features), self.bias)
        return matmul(x, self.operand("weight"), bias=self.bias).view(*input.shape[:-1], self.out_features)


class QuantizedExperts(Quantized):
    """A base to put before a model's own class of experts, which keeps its gate and its other parameters."""

    config: Any
    is_transposed: bool
    prepackable: tuple[str, ...] = ()  # The MXFP4 parameters, which are prepacked while their device gains from it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (chosen := private.experts_implementation(self.config)) != "gpurt":
            raise NotImplementedError(f"{chosen!r} cannot run experts that gpurt keeps quantized; load the model again")
        return super().forward(*args, **kwargs)

    def prepack(self) -> None:
        """Reorder the codes one tensor at a time. Each parameter lets go of its old memory, whoever refers to it."""
        for codes in map(self.get_parameter, self.prepackable):
            if prepacking.suits(codes):
                codes.data = prepacking.prepacked(codes.data)

    def convert_tensor(self, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Give MXFP4's codes the order that suits the device that they move to."""
        if not any(tensor is getattr(self, name) for name in self.prepackable):
            return super().convert_tensor(convert, tensor)
        probe = convert(tensor.new_empty(0))
        move = convert if probe.dtype is tensor.dtype else functools.partial(Tensor.to, device=probe.device)
        return prepacking.prepacked(move(tensor)) if prepacking.suits(probe) else move(prepacking.restored(tensor))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find a derived class by its name, so it is given the model's own. Nothing stays prepacked."""
        twin = object.__new__(type(self))  # It has its own tables of parameters, so that this module's do not change.
        vars(twin).update({key: each.copy() if isinstance(each, dict) else each for key, each in vars(self).items()})
        for name in self.prepackable:
            if prepacking.is_prepacked(codes := getattr(self, name)):
                twin.register_parameter(name, nn.Parameter(prepacking.restored(codes), requires_grad=False))
        return _new_experts, type(self).__bases__[1:], vars(twin)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy keeps the order of its codes."""
        made = memo[id(self)] = object.__new__(type(self))
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made


def make_room(module: nn.Module, name: str, stored: Format, codes: Tensor, scales: Tensor) -> None:
    """Give a linear layer or a module of experts these parameters in place of its weight ``name``."""
    if not isinstance(module, Quantized):
        base: type = type(module)
        module.__class__ = QuantizedLinear if base is nn.Linear else _experts_class(base)
        assert isinstance(module, Quantized)
        module.formats = {}
        module.register_load_state_dict_pre_hook(_check_loaded_fp8)  # type: ignore[no-untyped-call]
    module.formats[name] = stored
    placeholder = getattr(module, name).detach()
    delattr(module, name)
    if stored.codes != name:  # The model's initializer still looks for the weight. This one is on the meta device.
        setattr(module, name, placeholder)
    module.register_parameter(stored.codes, nn.Parameter(codes, requires_grad=False))
    module.register_parameter(stored.scales, nn.Parameter(scales, requires_grad=False))
    if isinstance(module, QuantizedExperts) and codes.shape == (*scales.shape, mxfp4.BLOCK_BYTES):
        if not module.prepackable:
            module.register_state_dict_post_hook(_restore_saved_codes)  # type: ignore[no-untyped-call]
            module.register_load_state_dict_pre_hook(_prepack_loaded_codes)  # type: ignore[no-untyped-call]
        module.prepackable += (stored.codes,)


def quantized_weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, Format]]:
    """The format of each quantized weight, after the name of its module and that module."""
    for path, module in model.named_modules():
        if isinstance(module, Quantized):
            yield from ((path, module, stored) for stored in module.formats.values())


def _check_loaded_fp8(module: Quantized, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """PyTorch would cast any other type to codes, which the scales would then not fit."""
    for name in (each.codes for each in module.formats.values() if each.block):
        given, wanted = state.get(key := prefix + name), getattr(module, name).dtype
        if isinstance(given, Tensor) and given.dtype is not wanted:
            raise TypeError(f"{key} is {given.dtype}, but this model keeps it in {wanted}; use from_pretrained")


def _restore_saved_codes(module: QuantizedExperts, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The restored bytes go to the host, because the GPU may have no room for a second copy of every layer."""
    for name in module.prepackable:
        if prefix + name in state and prepacking.is_prepacked(codes := state[prefix + name]):
            blocks = prepacking.restored(codes)
            state[prefix + name] = blocks if blocks.is_meta else blocks.cpu()


def _prepack_loaded_codes(module: QuantizedExperts, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """``state`` is this module's own dictionary, so what is put there is freed before the next layer loads."""
    for name in module.prepackable:
        codes, given = getattr(module, name), state.get(key := prefix + name)
        if not isinstance(given, Tensor):
            continue
        if given.dtype is not torch.uint8:
            raise TypeError(f"{key} is {given.dtype}, but mxfp4's blocks are uint8, as state_dict() gives them")
        if prepacking.is_prepacked(codes):
            shape = (*codes.shape[:-1], codes.shape[-1] // mxfp4.BLOCK_BYTES, mxfp4.BLOCK_BYTES)
            if given.shape != shape:
                raise ValueError(f"{key} has shape {tuple(given.shape)}, but the model's blocks have shape {shape}")
            state[key] = prepacking.prepacked(given.to(codes.device))


@functools.cache
def _experts_class(base: type) -> type[Any]:
    return type(f"Quantized{base.__name__}", (QuantizedExperts, base), {})


def _new_experts(base: type) -> Any:
    return object.__new__(_experts_class(base))
