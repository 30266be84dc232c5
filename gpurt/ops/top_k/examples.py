"""Top-k problems that reach each kernel."""

import numpy as np

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal
from gpurt.operands import Spec
from gpurt.ops.top_k.problem import TopKProblem
from gpurt.runtime import Device


def _example(label: str, rows: int, length: int, k: int) -> Example:
    x = normal(dtypes.FLOAT32, rows, length)
    expected = np.sort(x)[:, ::-1][:, :k].astype(np.float64)
    return Example(f"{label}, float32", {"x": x}, expected, 0, x.size, {"k": k})


def _to_check(small: bool) -> list[Example]:
    return [
        _example("short rows", 37 if small else 16387, 128, 8),
        _example("long rows", 2 if small else 64, 50257, 50),
        _example("a large k", 1 if small else 16, 4500 if small else 50257, 4400),
    ]


def _typical(device: Device) -> dict[str, TopKProblem]:
    shapes = {"routing": ((16384, 128), 8), "sampling": ((64, 128256), 50)}
    return {
        label: TopKProblem(device, Spec.dense(shape, dtypes.FLOAT32), k, -1, True)
        for label, (shape, k) in shapes.items()
    }


EXAMPLES = Examples(_to_check, _typical)
