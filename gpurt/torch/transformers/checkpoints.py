"""Finds a checkpoint's quantized weights, and makes room for them in a model that is still on the meta device.

The files' headers say which weights those are. A configuration's list of exceptions is often missing or incomplete.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from gpurt.layout import ceil_div
from gpurt.torch.transformers.quantized import Format, make_room

_EXPERTS_WEIGHTS = "gate_up_proj", "up_proj", "down_proj"
_SCALE_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E8M0": torch.float8_e8m0fnu}


class Entry(NamedTuple):
    """A tensor in a safetensors file's header."""

    dtype: str
    shape: list[int]


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f'experts_implementation="gpurt" does not implement {what}')


def read_headers(files: Sequence[str] | None) -> dict[str, Entry]:
    if not files or not all(str(path).endswith(".safetensors") for path in files):
        raise unsupported("quantized weights that are not in safetensors files")
    entries = {}
    for path in files:
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118
                entries[key] = Entry((tensor := file.get_slice(key)).get_dtype(), tensor.get_shape())
    return entries


def prepare(model: Any, entries: dict[str, Entry], rename: Callable[[str], str], block: Sequence[int] | None) -> None:
    """``rename`` gives the parameter that a key is loaded into. ``block`` is fp8's, and None means MXFP4."""
    sources: dict[str, list[str]] = {}
    for key, entry in entries.items():
        if entry.dtype.startswith(("F8_E4", "F8_E5")) or key.endswith("_blocks"):
            sources.setdefault(rename(key.removesuffix("_blocks")), []).append(key)
    # DeepSeek's files have a layer that the model leaves out, so some keys have no parameter.
    for target, weight in list(model.named_parameters(remove_duplicate=False)):
        if keys := sources.get(target):
            path, _, name = target.rpartition(".")
            module = model.get_submodule(path)
            is_experts = name in _EXPERTS_WEIGHTS and hasattr(module, "is_transposed")
            if not is_experts and (type(module) is not nn.Linear or name != "weight"):
                raise unsupported(f"a quantized {type(module).__name__}, which {keys[0]} belongs to")
            if block is None:
                _prepare_mxfp4(module, name, keys[0], entries)
            else:
                _prepare_fp8(module, name, weight, keys, entries, block)


def _prepare_mxfp4(module: nn.Module, name: str, key: str, entries: dict[str, Entry]) -> None:
    blocks, scales = entries[key], _scales_of(key, f"{key.removesuffix('_blocks')}_scales", entries)
    if (blocks.dtype, scales.dtype) != ("U8", "U8"):
        raise unsupported(f"mxfp4 in {blocks.dtype} with scales in {scales.dtype}, as {key} is")
    stored = Format(f"{name}_blocks", f"{name}_scales", None, torch.uint8)
    make_room(module, name, stored, _meta(blocks.shape, torch.uint8), _meta(scales.shape, torch.uint8))


def _prepare_fp8(
    module: nn.Module, name: str, weight: Tensor, keys: list[str], entries: dict[str, Entry], block: Sequence[int]
) -> None:
    """Experts are often stored one by one, so a weight has many keys, which transformers will join."""
    rows, columns = weight.shape[-2:]
    extents = block[::-1] if getattr(module, "is_transposed", False) else block
    for key in keys:
        codes, scales = entries[key], _scales_of(key, f"{key}_scale_inv", entries)
        if codes.dtype != "F8_E4M3" or scales.dtype not in _SCALE_TYPES:
            raise unsupported(f"fp8 in {codes.dtype} with scales in {scales.dtype}, as {key} is")
        if codes.shape[-2:] == [rows // 2, columns] and rows // 2 % extents[0]:  # A block would span gate and up.
            raise unsupported(f"a gate whose {rows // 2} rows are not whole blocks of {extents[0]}, as in {key}")
        if scales.shape != _grid(codes.shape, extents):
            raise ValueError(f"{key} is {codes.shape}, so in blocks of {block} its scales cannot be {scales.shape}")
    stored = Format(name, f"{name}_scale_inv", (block[0], block[1]), _SCALE_TYPES[scales.dtype])
    grid = _grid(weight.shape, extents)
    make_room(module, name, stored, _meta(weight.shape, torch.float8_e4m3fn), _meta(grid, stored.scale_type))


def _scales_of(key: str, scales_key: str, entries: dict[str, Entry]) -> Entry:
    if scales_key not in entries:
        raise ValueError(f"the checkpoint has the quantized {key}, but lacks its scales, {scales_key}")
    return entries[scales_key]


def _grid(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [*shape[:-2], *map(ceil_div, shape[-2:], block)]


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
