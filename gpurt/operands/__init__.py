"""What ops say of their operands: layouts, checks, limits, outputs, staging and scales."""

from gpurt.operands.checks import FLOATS, Operand, Values, check_type, common_device, present
from gpurt.operands.factors import BLOCK, Factor, FactorSpec
from gpurt.operands.limits import MAX_EXTENT
from gpurt.operands.outputs import ArrayOutput, ScaledOutput, TupleOutput
from gpurt.operands.scaled import Scaled, ScaledView, as_factor
from gpurt.operands.specs import Spec
from gpurt.runtime.arrays.elementwise import CHUNK_BYTES
