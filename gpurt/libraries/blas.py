"""cuBLAS and hipBLAS."""

from typing import ClassVar

from gpurt.libraries.gemm import MAX_WORKSPACE_BYTES, Arguments, Gemm
from gpurt.libraries.handle import Handle
from gpurt.libraries.tables import Table

_FLOAT32_SUMS = "MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"


class Blas(Handle):
    """A cuBLAS or hipBLAS handle, set to its stream."""

    table: Table

    SUFFIX = ""
    SIGNATURES: ClassVar[dict[str, str]] = {
        "Create": "p",
        "SetStream": "pp",
        "SetMathMode": "pi",
        "SetWorkspace": "ppz",
        "GemmStridedBatchedEx": "piiiiippiilpiilppiiliii",
    }

    def _open(self) -> int:
        handle = super()._open()
        if _FLOAT32_SUMS in self.table.blas:
            self.call("SetMathMode", handle, self.table.blas[_FLOAT32_SUMS])
        return handle

    def attach(self, stream: int) -> None:
        self.call("SetStream", self.handle, stream)

    @property
    def workspace_bytes(self) -> int:
        """It takes a workspace only where setting the stream is known to withdraw that again."""
        return MAX_WORKSPACE_BYTES if _FLOAT32_SUMS in self.table.blas else 0

    def serves(self, gemm: Gemm) -> bool:
        dtype = gemm.a.dtype
        is_uniform = dtype is gemm.b.dtype and gemm.d.dtype in (dtype, gemm.accumulator_type)
        return gemm.is_plain and is_uniform and dtype.itemsize > 1

    def multiply(self, gemm: Gemm, given: Arguments[int], workspace: int, stream: int) -> None:
        constants, types, (a, b, d) = self.table.blas, self.table.types, (gemm.a, gemm.b, gemm.d)
        arguments = (
            *(self.handle, constants["OP_N" if b.row_major else "OP_T"], constants["OP_N" if a.row_major else "OP_T"]),
            *(gemm.n, gemm.m, gemm.k, given.alpha),
            *(given.b, types[b.dtype.name], b.leading, b.batch_stride),
            *(given.a, types[a.dtype.name], a.leading, a.batch_stride),
            *(given.beta, given.d, types[d.dtype.name], d.leading, d.batch_stride),
            *(gemm.batch, constants[gemm.compute_type], constants["GEMM_DEFAULT"]),
        )

        def launch() -> int:
            if workspace:
                self.call_directly("SetWorkspace", self.handle, workspace, MAX_WORKSPACE_BYTES)
            status: int = self.functions["GemmStridedBatchedEx"](*arguments)
            if workspace:  # A user's own call on this handle must not find it.
                self.call_directly("SetStream", self.handle, stream)
            return status

        with self.lock:
            if status := self.driver.call_library(launch):
                raise self.error("GemmStridedBatchedEx", status)
