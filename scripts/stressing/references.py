"""Each op in float64, sharing nothing with gpurt. Convolutions have 3 x 3 x 3 filters and their channels last."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Values: TypeAlias = np.ndarray[Any, Any]
Activation: TypeAlias = Callable[[Values], Values]

ZEROS = ("zeros",) * 3
LIMIT = 1.03  # No first product comes near it, so rounding never moves one across the clamp.

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_PADDING_MODES = {"zeros": "constant", "replicate": "edge", "reflect": "reflect"}


def _groups(sizes: Values) -> list[slice]:
    ends = np.cumsum(sizes).astype(int)
    return [slice(end - int(size), end) for end, size in zip(ends, sizes, strict=True)]


def _enlarged(small: Values, shape: Sequence[int]) -> Values:
    return small[np.ix_(*(np.arange(want) * have // want for have, want in zip(small.shape, shape, strict=True)))]


def _slope(function: Activation, x: Values, direction: Values | float = 1) -> Values:
    return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6


def silu(x: Values) -> Values:
    return x / (1 + np.exp(-x))


def leaky_relu(x: Values) -> Values:
    """Its slope is a quarter."""
    return np.maximum(x, x / 4)


def relu2(x: Values) -> Values:
    return np.maximum(x, 0) ** 2


def swiglu(x: Values, limit: float = np.inf) -> Values:
    gate, up = np.split(x, 2, axis=-1)
    return silu(np.minimum(gate, limit)) * up.clip(-limit, limit)


def clamped_swiglu(x: Values) -> Values:
    return swiglu(x, LIMIT)


def gpt_oss(x: Values) -> Values:
    return silu(1.702 * np.minimum(x[..., ::2], 7)) / 1.702 * (x[..., 1::2].clip(-7, 7) + 1)


def from_fp8(codes: Values, scales: Values) -> Values:
    """The blocks are whole."""
    return codes * _enlarged(scales, codes.shape)


def from_mxfp4(packed: Values, scales: Values) -> Values:
    codes = np.stack([packed % 16, packed // 16], -1).reshape(*packed.shape[:-1], -1).astype(int)
    return np.concatenate([_E2M1, -_E2M1])[codes] * np.repeat(2 ** (scales - 127), 32, -1)


def quantize(x: Values) -> list[Values]:
    scale = np.abs(x).max() / 448
    return [x / scale, scale]


def quantize_blocks(x: Values) -> list[Values]:
    scales = np.abs(x).reshape(len(x), -1, 128).max(2) / 448
    return [x / _enlarged(scales, x.shape), scales]


def quantize_mxfp4(x: Values) -> list[Values]:
    exponents = np.floor(np.log2(np.abs(x).reshape(len(x), -1, 32).max(2))) - 2
    distances = np.abs(np.abs(x / _enlarged(2**exponents, x.shape))[..., None] - _E2M1)
    codes = (distances + 1e-9 * (np.arange(8) % 2)).argmin(2) + 8 * (x < 0)  # The even code wins a tie.
    return [codes[:, ::2] + 16 * codes[:, 1::2], exponents + 127]


def matmul(a: Values, b: Values, bias: Values | float = 0) -> list[Values]:
    return [a @ b + bias]


def ragged_dot(lhs: Values, rhs: Values, sizes: Values, bias: Values | None = None) -> list[Values]:
    out = np.zeros((len(lhs), rhs.shape[2]))
    for group, rows in enumerate(_groups(sizes)):
        out[rows] = lhs[rows] @ rhs[group] + (0 if bias is None else bias[group])
    return [out]


def ragged_gradient(lhs: Values, rhs: Values, sizes: Values) -> list[Values]:
    return [np.stack([lhs[rows].T @ rhs[rows] for rows in _groups(sizes)])]


def _choices(ids: Values, experts: int) -> Values:
    """[experts, tokens, choices], which is True where that expert is chosen."""
    return ids == np.arange(experts)[:, None, None]


def moe(
    x: Values, w_up: Values, w_down: Values, ids: Values, weights: Values, *biases: Values, activation: Activation
) -> list[Values]:
    bias_up, bias_down = [each[:, None] for each in biases] or (0, 0)
    shares = (_choices(ids, len(w_up)) * weights).sum(2, keepdims=True)
    return [(shares * (activation(x @ w_up + bias_up) @ w_down + bias_down)).sum(0)]


def moe_backward(
    d_out: Values, x: Values, w_up: Values, w_down: Values, ids: Values, weights: Values, *, activation: Activation
) -> list[Values]:
    """The gradients of x, w_up, w_down and the routing weights. A gate must be in the first half of its row."""
    chosen, first = _choices(ids, len(w_up)), x @ w_up
    hidden, d_results = activation(first), (chosen * weights).sum(2, keepdims=True) * d_out
    parts = np.arange(first.shape[2]) // hidden.shape[2]
    d_first = np.concatenate(
        [_slope(activation, first, parts == part) * (d_results @ w_down.mT) for part in np.unique(parts)], 2
    )
    d_weights = (chosen * (hidden @ w_down * d_out).sum(2, keepdims=True)).sum(0)
    return [(d_first @ w_up.mT).sum(0), x.T @ d_first, hidden.mT @ d_results, d_weights]


def _padded(x: Values, axis: int, mode: str, width: int = 1) -> Values:
    return np.pad(x, [(width * (each == axis),) * 2 for each in range(x.ndim)], _PADDING_MODES[mode])


def _windows(x: Values, modes: Sequence[str | None], stride: int = 1, width: int = 1) -> Values:
    """[samples, depth, height, width, channels, 3, 3, 3]. An axis whose mode is None has no padding."""
    for axis, mode in enumerate(modes, 1):
        x = _padded(x, axis, mode, width) if mode else x
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3, 3), axis=(1, 2, 3))[:, ::stride, ::stride, ::stride]


def _correlated(windows: Values, w: Values) -> Values:
    return np.tensordot(windows, w, ([5, 6, 7, 4], [1, 2, 3, 4]))


def conv3d(x: Values, w: Values) -> list[Values]:
    return [_correlated(_windows(x, ZEROS), w)]


def conv3d_backward_data(dy: Values, w: Values) -> list[Values]:
    return conv3d(dy, w[:, ::-1, ::-1, ::-1].swapaxes(0, 4))


def conv3d_backward_weight(x: Values, dy: Values, modes: Sequence[str] = ZEROS, stride: int = 1) -> list[Values]:
    return [np.moveaxis(np.tensordot(dy, _windows(x, modes, stride), ([0, 1, 2, 3], [0, 1, 2, 3])), 1, 4)]


def conv3d_passes(x: Values, w: Values, dy: Values, modes: Sequence[str] = ZEROS, stride: int = 1) -> list[Values]:
    """The result, and the gradients of x and w."""
    spread = np.zeros((*x.shape[:4], len(w)))
    spread[:, ::stride, ::stride, ::stride] = dy
    dx = _correlated(_windows(spread, ZEROS, width=2), w[:, ::-1, ::-1, ::-1].swapaxes(0, 4))
    for axis, mode in enumerate(modes, 1):  # Padding is a matrix, so its transpose gives the gradient.
        dx = np.moveaxis(np.moveaxis(dx, axis, 4) @ _padded(np.eye(x.shape[axis]), 0, mode), 4, axis)
    return [_correlated(_windows(x, modes, stride), w), dx, *conv3d_backward_weight(x, dy, modes, stride)]


def _upsampled(x: Values) -> Values:
    return x.repeat(2, 2).repeat(2, 3)


def conv3d_upsample(x: Values, w: Values) -> list[Values]:
    return conv3d(_upsampled(x), w)


def conv3d_history(x: Values, w: Values, history: Values, bias: Values, residual: Values) -> list[Values]:
    """The depth has no padding. If the history's frames are larger than x's, x is upsampled."""
    frames = np.concatenate([history, x if x.shape[2] == history.shape[2] else _upsampled(x)], 1)
    return [leaky_relu(_correlated(_windows(frames, (None, "zeros", "zeros")), w) + bias + residual)]


def _mean(x: Values, groups: int | None) -> Values:
    """x is [samples, pixels, channels]. With no groups, each pixel has its own mean."""
    if not groups:
        return x.mean(2, keepdims=True)
    return _enlarged(x.reshape(*x.shape[:2], groups, -1).mean((1, 3))[:, None], x.shape)


def _normalised(x: Values, groups: int | None) -> tuple[Values, Values]:
    centred = x - _mean(x, groups) if groups else x
    deviation = np.sqrt(_mean(centred**2, groups) + (1e-5 if groups else 1e-6))
    return centred / deviation, deviation


def norm(
    x: Values, weight: Values, bias: Values, *modulation: Values, groups: int | None, activation: Activation
) -> list[Values]:
    """It is group_norm, or rms_norm if there are no groups."""
    scale, shift = [_enlarged(each, x.shape) for each in modulation] or (1, 0)
    return [activation((_normalised(x, groups)[0] * weight + bias) * scale + shift)]


def norm_backward(dy: Values, x: Values, weight: Values, bias: Values, *, groups: int | None) -> list[Values]:
    """The gradients of x, the weight and the bias, through silu."""
    unit, deviation = _normalised(x, groups)
    d_affine = dy * _slope(silu, unit * weight + bias)
    d_unit = d_affine * weight
    dx = d_unit - unit * _mean(d_unit * unit, groups) - (_mean(d_unit, groups) if groups else 0)
    return [dx / deviation, (d_affine * unit).sum((0, 1)), d_affine.sum((0, 1))]


def _softmax(
    q: Values, k: Values, visible: Values | bool = True, softcap: float | None = None, sinks: Values | None = None
) -> tuple[Values, Values]:
    """The weights, and the derivative of each score by its dot product. A query that sees no key has no weights."""
    scale = q.shape[3] ** -0.5
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    powers = np.exp(scores) * visible
    totals = powers.sum(3, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return powers / np.where(totals, totals, 1), scale * (1 - (scores / (softcap or np.inf)) ** 2)


def attention(q: Values, k: Values, v: Values, **options: Any) -> list[Values]:
    k, v = (each.repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return [_softmax(q, k, **options)[0] @ v]


def attention_backward(dout: Values, q: Values, k: Values, v: Values, **options: Any) -> list[Values]:
    (weights, slopes), d_weights = _softmax(q, k, **options), dout @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True)) * slopes
    return [d_scores @ k, d_scores.mT @ q, weights.mT @ dout]


def band(queries: int, keys: int, left: float = np.inf) -> Values:
    """The keys that each causal query sees, where the diagonal ends at the last query and the last key."""
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (behind >= 0) & (behind <= left)


def same_sequence(totals: Values, length: int) -> Values:
    """The keys that each packed query sees. Rows past the last total see none."""
    sequences = np.searchsorted(totals, np.arange(length), "right")
    return (sequences[:, None] == sequences) & (sequences < len(totals))


def unpaged(cache: Values, table: Values, lengths: Values) -> Values:
    return np.concatenate(cache[table[0].astype(int)], 1)[None, :, : int(lengths[0])]


def top_k(x: Values, k: int, largest: bool = True) -> list[Values]:
    indices = np.argsort(-x if largest else x, axis=1, kind="stable")[:, :k]
    return [np.take_along_axis(x, indices, 1), indices]
