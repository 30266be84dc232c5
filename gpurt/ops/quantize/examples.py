"""Quantizations that reach each kernel."""

from gpurt import dtypes
from gpurt.dispatch.examples import Example, Examples, normal
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands import Spec, outputs
from gpurt.operands.scaled import Assembler
from gpurt.ops.quantize import reference
from gpurt.ops.quantize.problem import QuantizeProblem, describe
from gpurt.runtime import Array, Device


def _example(label: str, dtype: DType | str, shape: Ints, block: Ints | None) -> Example:
    x = normal(dtypes.BFLOAT16, *shape)
    problem, operands = describe(x, dtype, block=block)
    result = problem.output.join(outputs.allocated(problem.output, problem.device.internal.default_stream))
    reference.prepare(problem, operands, result)()
    expected = Assembler(result.block)([Array(result.data), Array(result.scale)]).dequantize("float64").numpy()
    return Example(f"{label}, {dtype}", {"x": x}, expected, 0, x.size, {"dtype": dtype, "block": block})


def _to_check(small: bool) -> list[Example]:
    shape = (130, 264) if small else (2050, 4104)
    blocks = {"one scale": None, "rows": (1, -1), "1 x 128": (1, 128), "128 x 128": (128, 128)}
    fp8 = [_example(label, dtype, shape, blocks[label]) for label, dtype in zip(blocks, dtypes.FP8, strict=True)]
    return [*fp8, _example("1 x 32", "mxfp4", (shape[0], shape[1] - 8), None)]


def _typical(device: Device) -> dict[str, QuantizeProblem]:
    return {"bfloat16": QuantizeProblem(device, Spec.dense((4096, 4096), dtypes.BFLOAT16), dtypes.E4M3FN, None, None)}


EXAMPLES = Examples(_to_check, _typical)
