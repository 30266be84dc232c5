"""cuBLAS and hipBLAS."""

from __future__ import annotations

from typing import ClassVar

from gpurt.libraries.gemm import Arguments, Gemm, Layout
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
        self._stream = stream
        self.call("SetStream", self.handle, stream)

    @property
    def _takes_workspace(self) -> bool:
        """Only where setting the stream is known to withdraw it again."""
        return _FLOAT32_SUMS in self.table.blas

    def _serves(self, gemm: Gemm) -> bool:
        types = (
            gemm.a.dtype is gemm.b.dtype and gemm.a.dtype.itemsize > 1 and gemm.d.dtype in (gemm.a.dtype, gemm.sum_type)
        )
        return gemm.is_plain and types

    def _multiply(self, gemm: Gemm, arguments: Arguments, workspace: int, workspace_bytes: int) -> None:
        constants = self.table.blas

        def operand(address: int, layout: Layout) -> tuple[int, int, int, int]:
            return address, self.table.types[layout.dtype.name], layout.leading, layout.batch_stride

        with self.lock:
            if workspace:
                self.call("SetWorkspace", self.handle, workspace, workspace_bytes)
            try:
                self.call(
                    "GemmStridedBatchedEx",
                    self.handle,
                    *(constants["OP_N" if layout.row_major else "OP_T"] for layout in (gemm.b, gemm.a)),
                    *(gemm.n, gemm.m, gemm.k),
                    gemm.scalar(arguments.alpha),
                    *operand(arguments.b, gemm.b),
                    *operand(arguments.a, gemm.a),
                    gemm.scalar(0),
                    *operand(arguments.d, gemm.d),
                    *(gemm.batch, constants[gemm.compute_type], constants["GEMM_DEFAULT"]),
                )
            finally:
                if workspace:  # a user's own call on this handle must not find it
                    self.attach(self._stream)
