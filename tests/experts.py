"""Random mixture-of-experts layers, and a float64 reference that shares nothing with gpurt's."""

import numpy as np
from matmul_support import exact, gelu
from support import BF16, poison

import gpurt as rt


def sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


def gpt_oss(x):
    gate, up = np.minimum(x[:, ::2], 7), np.clip(x[:, 1::2], -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


def gated(function):
    return lambda x: function(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :]


def clamped_swiglu(limit):
    def function(x):
        gate, up = np.split(x, 2, axis=1)
        return np.minimum(gate, limit) * sigmoid(np.minimum(gate, limit)) * np.clip(up, -limit, limit)

    return function


CLAMPED = ("swiglu", 2.5)
ACTIVATIONS = {
    "swiglu": gated(lambda x: x * sigmoid(x)),
    CLAMPED: clamped_swiglu(2.5),
    "geglu": gated(gelu),
    "gpt_oss": gpt_oss,
    "gelu": gelu,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def layer(device, t, choices, e, h, i, activation="swiglu", dtype=BF16, biases=False, k_major=True, seed=0):
    """The arguments of moe. Pre-activations are wide enough for gpt-oss's clamps to matter."""
    rng, columns = np.random.default_rng(seed), i if activation in ("gelu", "relu", "relu2") else 2 * i

    def weights(inputs, outputs, spread):
        values = (
            (rng.standard_normal((e, outputs, inputs), np.float32) * spread / max(inputs, 1) ** 0.5).astype(dtype).mT
        )
        return values if k_major else np.ascontiguousarray(values)

    arrays = {
        "x": rng.standard_normal((t, h), np.float32).astype(dtype),
        "w_up": weights(h, columns, 4),
        "w_down": weights(i, h, 1 / 8),
        "expert_ids": rng.integers(0, max(e, 1), (t, choices)),
        "weights": rng.uniform(0.1, 1, (t, choices)).astype(np.float32),
    }
    if biases:
        arrays["bias_up"], arrays["bias_down"] = (rng.standard_normal((e, n)).astype(dtype) for n in (columns, h))
    return {name: rt.asarray(array, device=device) for name, array in arrays.items()} | {"activation": activation}


def values(arguments):
    converted = {name: exact(each) for name, each in arguments.items() if name not in ("activation", "expert_ids")}
    return arguments | converted | {"expert_ids": np.asarray(arguments["expert_ids"])}


def reference(x, w_up, w_down, expert_ids, weights, activation, bias_up=None, bias_down=None):
    out = np.zeros(x.shape)
    for column, shares in zip(expert_ids.T, weights.T, strict=True):
        for expert in set(column.tolist()) & set(range(len(w_up))):
            rows = column == expert
            hidden = ACTIVATIONS[activation](x[rows] @ w_up[expert] + (0 if bias_up is None else bias_up[expert]))
            out[rows] += shares[rows, None] * (
                hidden @ w_down[expert] + (0 if bias_down is None else bias_down[expert])
            )
    return out


# Relative errors: a few roundings to the layer's type.
TOLERANCE = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 3e-6}


def assert_near(got, expected, tolerance):
    """Overall, and element by element, where the largest of many errors is several times the typical one."""
    assert got.shape == expected.shape
    error, typical = exact(got) - expected, np.sqrt(np.sum(expected**2) / max(np.count_nonzero(expected), 1))
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(expected)
    assert (np.abs(error) <= 8 * tolerance * (np.abs(expected) + typical)).all()


def check(runner, arguments, tolerance=None):
    """Runs with NaN in the result and in all scratch memory."""
    with rt.allocator(poison):
        out = rt.moe(**arguments, impl=runner[1])
    assert_near(out, reference(**values(arguments)), tolerance or TOLERANCE[out.dtype.name])
    return out
