"""Each op in float64, sharing nothing with gpurt. Convolutions have 3 x 3 x 3 filters and a padding of 1."""

import numpy as np


def _groups(sizes):
    ends = np.cumsum(sizes).astype(int)
    return [slice(end - int(size), end) for end, size in zip(ends, sizes, strict=True)]


def ragged_dot(lhs, rhs, sizes):
    out = np.zeros((len(lhs), rhs.shape[2]))
    for rows, matrix in zip(_groups(sizes), rhs, strict=True):
        out[rows] = lhs[rows] @ matrix
    return [out]


def ragged_gradient(lhs, rhs, sizes):
    return [np.stack([lhs[rows].T @ rhs[rows] for rows in _groups(sizes)])]


def moe(x, w_up, w_down, ids, weights):
    gate, up = np.split(x @ w_up, 2, axis=2)
    by_expert = (gate / (1 + np.exp(-gate)) * up) @ w_down
    return [(by_expert[ids.astype(int), np.arange(len(x))[:, None]] * weights[..., None]).sum(1)]


def matmul(a, b, bias):
    return [a @ b + bias]


def quantize(x):
    scale = np.abs(x).max() / 448
    return [x / scale, scale]


def _windows(x):
    """[samples, depth, height, width, channels, 3, 3, 3]."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (1, 1), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3), axis=(1, 2, 3))


def conv3d(x, w):
    return [np.tensordot(_windows(x), w, ([5, 6, 7, 4], [1, 2, 3, 4]))]


def conv3d_backward_data(dy, w):
    return conv3d(dy, w[:, ::-1, ::-1, ::-1].swapaxes(0, 4))


def conv3d_backward_weight(x, dy):
    return [np.moveaxis(np.tensordot(dy, _windows(x), ([0, 1, 2, 3], [0, 1, 2, 3])), 1, 4)]


def _softmax(q, k):
    powers = np.exp(q @ k.mT / q.shape[3] ** 0.5)
    return powers / powers.sum(3, keepdims=True)


def attention(q, k, v):
    return [_softmax(q, k) @ v]


def attention_backward(dout, q, k, v):
    weights, d_weights = _softmax(q, k), dout @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdims=True)) / q.shape[3] ** 0.5
    return [d_scores @ k, d_scores.mT @ q, weights.mT @ dout]


def packed_attention(q, k, v, sinks, totals):
    """It has a softcap of 2."""
    out = np.zeros_like(q)
    for rows in _groups(np.diff(totals)):
        powers = np.exp(2 * np.tanh(q[:, :, rows] @ k[:, :, rows].mT / q.shape[3] ** 0.5 / 2))
        out[:, :, rows] = powers @ v[:, :, rows] / (powers.sum(3, keepdims=True) + np.exp(sinks)[:, None, None])
    return [out]


def packed_attention_backward(dout, q, k, v, totals):
    gradients = np.zeros((3, *q.shape))
    for rows in _groups(np.diff(totals)):
        gradients[:, :, :, rows] = attention_backward(*(each[:, :, rows] for each in (dout, q, k, v)))
    return list(gradients)


def paged_attention(q, k, v, table, lengths):
    k, v = (np.concatenate(each[table[0].astype(int)], 1)[None, :, : int(lengths[0])] for each in (k, v))
    return attention(q, k, v)


def top_k(x, k):
    indices = np.argsort(-x, axis=1, kind="stable")[:, :k]
    return [np.take_along_axis(x, indices, 1), indices]
