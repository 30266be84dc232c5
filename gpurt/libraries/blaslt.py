"""cuBLASLt and hipBLASLt, which differ only by their table.

Real programs meet a new row count on most calls, and the library's heuristics take longer than a small product. So
nearby row counts share their answer, where the library can confirm that it serves.
"""

import ctypes
import functools
import struct
import zlib
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar

from gpurt import dtypes
from gpurt.backends.protocol import Backend, Driver
from gpurt.dtypes import DType
from gpurt.layout import next_power_of_two, round_up
from gpurt.libraries.gemm import MAX_WORKSPACE_BYTES, Arguments, Gemm, Layout
from gpurt.libraries.handle import Handle
from gpurt.libraries.tables import Table

_CACHED = 2048
_ANY_ADDRESS = 16  # The heuristics look only at whether a pointer is set, and at its alignment, which is at least this.
_SCALE_MODES = {"row": "OUTER_VEC_32F", "1x128": "VEC128_32F", "128x128": "BLK128x128_32F"}
_POINTERS = [f"MATMUL_DESC_{name}_POINTER" for name in ("BIAS", "B_SCALE", "A_SCALE", "D_SCALE")]  # Our a is its B.


class _Descriptor(c_void_p):
    """One of the library's objects on the host. It is destroyed when it is dropped."""

    __slots__ = ("destroy", "pointers")
    destroy: Any
    pointers: tuple[int | None, ...]  # what an operation points at now

    def __del__(self) -> None:
        if self.value:
            self.destroy(self)


@dataclass(slots=True, eq=False)
class Algorithm:
    """One way to compute a Gemm. Any handle of the device can run it."""

    gemm: Gemm
    operation: tuple[object, ...]  # the key of the operation descriptor
    layouts: tuple[_Descriptor, ...]
    opaque: bytes
    workspace_bytes: int
    has_run: bool = False

    @property
    def name(self) -> str:
        return f"algorithm {zlib.crc32(self.opaque):08x}"


def _representative_rows(gemm: Gemm) -> int:
    """m, rounded up by at most 16 rows or a sixteenth, unless it also shapes a stride or a vector of scales."""
    if gemm.m <= 16 or gemm.batch > 1 or not gemm.a.row_major or not {*gemm.scaling} <= {None, "tensor"}:
        return gemm.m
    return round_up(gemm.m, min(max(next_power_of_two(gemm.m) // 32, 16), 128))


class BlasLt(Handle):
    """A cuBLASLt or hipBLASLt handle. Each has its own operation descriptors, since a call writes to them."""

    table: Table

    SUFFIX = "Lt"
    SIGNATURES: ClassVar[dict[str, str]] = {
        "Create": "p",
        "GetVersion": "pp",  # AMD's; NVIDIA's is never called
        "MatmulDescCreate": "pii",
        "MatmulDescDestroy": "p",
        "MatmulDescSetAttribute": "pipz",
        "MatrixLayoutCreate": "pizzl",
        "MatrixLayoutDestroy": "p",
        "MatrixLayoutSetAttribute": "pipz",
        "MatmulPreferenceCreate": "p",
        "MatmulPreferenceDestroy": "p",
        "MatmulPreferenceSetAttribute": "pipz",
        "MatmulAlgoGetHeuristic": "pppppppipp",
        "MatmulAlgoCheck": "pppppppp",  # NVIDIA's alone
        "Matmul": "ppppppppppppppzp",
    }

    def __init__(self, backend: Backend, driver: Driver) -> None:
        super().__init__(backend, driver)
        self._pointer, self._result = c_void_p(self.handle), struct.Struct(f"{self.table.algorithm_bytes}sQi")
        self._matmul, self._heuristic = self.unchecked("Matmul"), self.unchecked("MatmulAlgoGetHeuristic")
        self._check: Any = "MatmulAlgoCheck" in self.functions and self.unchecked("MatmulAlgoCheck")
        self._operations: dict[tuple[object, ...], _Descriptor] = {}

    @classmethod
    def breaks_captures(cls, backend: Backend) -> bool:
        return cls.owns_memory(backend)  # A new handle clears that memory, on the default stream.

    def refusal(self, dtype: DType) -> str | None:
        arch, first_versions = self.driver.info.arch, self.table.lt_first_version
        if first_versions is not None:
            self.call("GetVersion", self.handle, ctypes.byref(version := ctypes.c_int()))
            if arch not in first_versions or version.value < first_versions[arch]:
                return f"cannot run on {arch}, which {self.title} {self.version} is not known to serve"
        return f"cannot take {dtype}, which {self.title} lacks" if dtype.name in self.table.lt_refuses else None

    @functools.lru_cache(maxsize=_CACHED)  # noqa: B019 - Handles live as long as the process.
    def algorithms(self, gemm: Gemm, most: int) -> list[Algorithm]:
        """The library's best guesses, best first. It may have none, even for documented types."""
        batch, m, n, k, a, b, d, c = gemm[:8]
        table, layout, key = self.table, self._layout, (a.dtype, a.row_major, b.row_major, gemm[8:])
        c = c or (d if d.dtype.itemsize > 1 else d._replace(dtype=dtypes.BFLOAT16))  # C is never fp8.
        rows = _representative_rows(gemm) if most == 1 and self._check else m
        nearby = self.algorithms(Gemm._make((batch, rows, *gemm[2:])), 1) if rows != m else []
        with self.lock:
            operation = self._operations.get(key) or self._open_operation(key, gemm)
            if not operation or d.dtype.name not in table.types:
                return []
            layouts = layout(b, k, n, batch), layout(a, m, k, batch), layout(c, m, n, batch), layout(d, m, n, batch)
            results, count = (ctypes.c_char * (most * table.result_bytes))(), ctypes.c_int()
            problem = self._pointer, operation, *layouts
            for opaque in (each.opaque for each in nearby):
                if not self.driver.call_library(self._check, *problem, opaque, results):
                    _, workspace_bytes, failed = self._result.unpack_from(results)
                    if not failed and workspace_bytes <= MAX_WORKSPACE_BYTES:
                        return [Algorithm(gemm, key, layouts, opaque, workspace_bytes)]
            preference = self._preference(b.alignment, a.alignment, c.alignment, d.alignment)
            status = self.driver.call_library(self._heuristic, *problem, preference, most, results, ctypes.byref(count))
        if status and status not in map(table.statuses.get, table.lt_no_algorithm):
            raise self.error("MatmulAlgoGetHeuristic", status)
        found = []
        for index in range(0 if status else count.value):
            opaque, workspace_bytes, failed = self._result.unpack_from(results, index * table.result_bytes)
            if not failed:
                found.append(Algorithm(gemm, key, layouts, opaque, workspace_bytes))
        return found

    def multiply(self, how: Algorithm, given: Arguments[int], workspace: int, stream: int) -> None:
        alpha, beta, d, a, b, c, _, _, _, d_scale, scalars = given
        if scalars:
            alpha, beta = c_void_p(scalars), c_void_p(scalars + 16)
        b_layout, a_layout, c_layout, d_layout = how.layouts
        # The first run may load kernels, which would abort another library's capture.
        call: Any = self.driver.on_device if how.has_run else self.driver.call_library
        with self.lock:
            operation = self._operations.get(how.operation) or self._open_operation(how.operation, how.gemm)
            if (pointers := given[6:10]) != operation.pointers:
                self._point(operation, pointers)
            status = call(
                self._matmul, self._pointer, operation, alpha, c_void_p(b), b_layout, c_void_p(a), a_layout,
                beta, c_void_p(c or (None if d_scale else d)), c_layout, c_void_p(d), d_layout,
                how.opaque, c_void_p(workspace), c_size_t(how.workspace_bytes), c_void_p(stream),
            )  # fmt: skip
        if status:
            raise self.error("Matmul", status)
        how.has_run = True

    def _open_operation(self, key: tuple[object, ...], gemm: Gemm) -> Any:
        """Make and keep the descriptor of all that does not depend on sizes. None if this vendor cannot express it."""
        constants, types, lt = self.table.blas, self.table.types, self.table.lt
        values: dict[str, int | None] = {}
        for side, layout, mode in zip("BA", (gemm.a, gemm.b), gemm.scaling, strict=True):
            values[f"TRANS{side}"] = constants["OP_N" if layout.row_major else "OP_T"]
            if mode in _SCALE_MODES:
                values[f"{side}_SCALE_MODE"] = lt.get(f"MATMUL_MATRIX_SCALE_{_SCALE_MODES[mode]}")
        if epilogue := "_".join(filter(None, (gemm.activation, "bias" if gemm.bias else None))):
            values["EPILOGUE"] = lt[f"EPILOGUE_{epilogue.upper()}"]
        if gemm.bias:
            values["BIAS_DATA_TYPE"] = types[gemm.bias.name]
        if gemm.scalars_on_device:
            values["POINTER_MODE"] = constants.get("POINTER_MODE_DEVICE")
        if None in values.values() or (gemm.scales_result and "MATMUL_DESC_D_SCALE_POINTER" not in lt):
            return None
        operation = self._new("MatmulDesc", constants[gemm.compute_type], types[gemm.accumulator_type.name])
        for name, value in values.items():
            self._set("MatmulDesc", operation, f"MATMUL_DESC_{name}", value)
        used = gemm.bias, *gemm.scaling, gemm.scales_result
        self._point(operation, tuple([_ANY_ADDRESS if each else None for each in used]))
        self._operations[key] = operation
        return operation

    def _point(self, operation: _Descriptor, pointers: tuple[int | None, ...]) -> None:
        for attribute, address in zip(_POINTERS, pointers, strict=True):
            if address:
                self._set("MatmulDesc", operation, attribute, address, "Q")
        operation.pointers = pointers

    @functools.lru_cache(maxsize=_CACHED)  # noqa: B019
    def _layout(self, layout: Layout, rows: int, columns: int, batch: int) -> _Descriptor:
        contiguous, other = (columns, rows) if layout.row_major else (rows, columns)
        made = self._new("MatrixLayout", self.table.types[layout.dtype.name], contiguous, other, layout.leading)
        if batch > 1:
            self._set("MatrixLayout", made, "MATRIX_LAYOUT_BATCH_COUNT", batch)
            self._set("MatrixLayout", made, "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", layout.batch_stride, "q")
        return made

    @functools.cache  # noqa: B019
    def _preference(self, *alignments: int) -> _Descriptor:
        made = self._new("MatmulPreference")
        self._set("MatmulPreference", made, "MATMUL_PREF_MAX_WORKSPACE_BYTES", MAX_WORKSPACE_BYTES, "Q")
        if exact := self.table.lt.get("REDUCTION_SCHEME_COMPUTE_TYPE"):  # The others add partials in the output's type.
            self._set("MatmulPreference", made, "MATMUL_PREF_REDUCTION_SCHEME_MASK", exact)
            for side, alignment in zip("ABCD", alignments, strict=True):
                self._set("MatmulPreference", made, f"MATMUL_PREF_MIN_ALIGNMENT_{side}_BYTES", alignment)
        return made

    def _new(self, kind: str, *args: int) -> _Descriptor:
        made = _Descriptor()
        made.destroy = self.functions[f"{kind}Destroy"]
        self.call_directly(f"{kind}Create", ctypes.byref(made), *args)
        return made

    def _set(self, kind: str, descriptor: _Descriptor, attribute: str, value: int | None, code: str = "i") -> None:
        packed = struct.pack(code, value)
        self.call_directly(f"{kind}SetAttribute", descriptor, self.table.lt[attribute], packed, len(packed))
