"""cuBLASLt and hipBLASLt, which differ only by their table."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import weakref
from typing import ClassVar, NamedTuple

from gpurt import dtypes
from gpurt.backends.protocol import Backend
from gpurt.dtypes import DType
from gpurt.forks import freed_in_children
from gpurt.libraries.gemm import Arguments, Gemm, Layout
from gpurt.libraries.handle import Handle
from gpurt.libraries.tables import Table

MAX_WORKSPACE_BYTES = 32 << 20

_CACHED_PRODUCTS = 2048
_ANY_ADDRESS = 16  # the heuristics look at whether a pointer is set, and at its alignment, of which this is the least
_SCALE_MODES = {"row": "OUTER_VEC_32F", "1x128": "VEC128_32F", "128x128": "BLK128x128_32F"}
_NO_ALGORITHM = ("STATUS_NOT_SUPPORTED", "STATUS_INVALID_VALUE", "STATUS_ARCH_MISMATCH")


class Algorithm(NamedTuple):
    opaque: bytes
    workspace_bytes: int


class BlasLt(Handle):
    """A cuBLASLt or hipBLASLt handle."""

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
        "Matmul": "ppppppppppppppzp",
    }

    @classmethod
    def breaks_captures(cls, backend: Backend) -> bool:
        return cls.owns_memory(backend)  # which it clears, on the default stream

    def _refusal(self, dtype: DType) -> str | None:
        arch, first_versions = self.driver.info.arch, self.table.lt_first_version
        if first_versions is not None:
            self.call("GetVersion", self.handle, ctypes.byref(version := ctypes.c_int()))
            if arch not in first_versions or version.value < first_versions[arch]:
                return f"cannot run on {arch}, which {self.title} {self.version} is not known to serve"
        return f"cannot take {dtype}, which {self.title} lacks" if dtype.name in self.table.lt_refuses else None

    @functools.lru_cache(maxsize=_CACHED_PRODUCTS)  # noqa: B019 - handles live as long as the process
    def _prepare(self, gemm: Gemm) -> Product | None:
        """None if this vendor has no way to say it."""
        modes = [f"MATMUL_MATRIX_SCALE_{_SCALE_MODES[mode]}" for mode in gemm.scaling if mode in _SCALE_MODES]
        needed = modes + ["MATMUL_DESC_POINTER_MODE"] * gemm.scalars_on_device
        needed += ["MATMUL_DESC_D_SCALE_POINTER"] * gemm.scales_result
        known = gemm.d.dtype.name in self.table.types and all(name in self.table.lt for name in needed)
        return Product(self, gemm) if known else None


class Product:
    """A Gemm's descriptors. Any handle of the device can run it."""

    def __init__(self, library: BlasLt, gemm: Gemm) -> None:
        self._library, self._gemm, self.lock = library, gemm, freed_in_children(threading.Lock())
        self._algorithms: dict[int, list[Algorithm]] = {}
        self._pointers: tuple[int, ...] = ()
        constants, types = library.table.blas, library.table.types
        self._operation = self._create("MatmulDesc", constants[gemm.compute_type], types[gemm.sum_type.name])
        for side, layout in (("A", gemm.b), ("B", gemm.a)):
            self._describe(f"TRANS{side}", constants["OP_N" if layout.row_major else "OP_T"])
        if gemm.bias or gemm.activation:
            epilogue = "_".join(filter(None, (gemm.activation, "bias" if gemm.bias else None))).upper()
            self._describe("EPILOGUE", library.table.lt[f"EPILOGUE_{epilogue}"])
        if gemm.bias:
            self._describe("BIAS_DATA_TYPE", types[gemm.bias.name])
        if gemm.scalars_on_device:
            self._describe("POINTER_MODE", constants["POINTER_MODE_DEVICE"])
        for side, mode in zip("BA", gemm.scaling, strict=True):
            if mode in _SCALE_MODES:
                self._describe(f"{side}_SCALE_MODE", library.table.lt[f"MATMUL_MATRIX_SCALE_{_SCALE_MODES[mode]}"])
        unread = gemm.d if gemm.d.dtype.itemsize > 1 else gemm.d._replace(dtype=dtypes.BFLOAT16)  # C is never fp8
        self._operands = (gemm.b, gemm.a, gemm.c or unread, gemm.d)
        shapes = ((gemm.k, gemm.n), (gemm.m, gemm.k), (gemm.m, gemm.n), (gemm.m, gemm.n))
        self._layouts = [self._layout(layout, *shape) for layout, shape in zip(self._operands, shapes, strict=True)]

    def algorithms(self, most: int) -> list[Algorithm]:
        """The library's best guesses, best first. It may have none, even for documented types."""
        with self.lock, self._library.lock:
            if most not in self._algorithms:
                self._point_at((_ANY_ADDRESS,) * 4)
                self._algorithms[most] = self._ask(most)
            return self._algorithms[most]

    def work(self, handle: BlasLt, algorithm: Algorithm, given: Arguments, workspace: int) -> Step:
        """One call, and its packed arguments."""
        gemm = self._gemm
        c = given.c or (0 if gemm.scales_result else given.d)
        addresses = given.b, given.a, c, given.d, workspace, given.scalars, given.scalars + 16
        described = given.bias, given.b_scale, given.a_scale, given.d_scale
        scalars = None if gemm.scalars_on_device else (gemm.scalar(given.alpha), gemm.scalar(given.beta))
        return LibraryWork(self._bind, handle, algorithm, scalars), struct.pack("11Q", *addresses, *described)

    def _bind(
        self, handle: BlasLt, algorithm: Algorithm, scalars: tuple[bytes, bytes] | None, stream: int, memory: bytearray
    ) -> Launch:
        pointer, driver, function = ctypes.c_void_p, handle.driver, handle.unchecked("Matmul")
        first, second, c, d, workspace, *on_device = (pointer.from_buffer(memory, 8 * word) for word in range(7))
        described, (alpha, beta), layouts = (
            memoryview(memory).cast("Q")[7:],
            scalars or on_device,
            [*map(pointer, self._layouts)],
        )
        arguments = (
            *(pointer(handle.handle), pointer(self._operation), alpha, first, layouts[0], second, layouts[1]),
            *(beta, c, layouts[2], d, layouts[3], algorithm.opaque),
            *(workspace, ctypes.c_size_t(algorithm.workspace_bytes), pointer(stream)),
        )
        call, points = driver.call_library, any(described)

        def launch() -> None:
            nonlocal call
            with self.lock, handle.lock:
                if points:
                    self._point_at(tuple(described))
                if status := call(function, *arguments):
                    raise handle.error("Matmul", status)
            call = driver.on_device  # it has loaded its kernels now

        return launch

    def _ask(self, most: int) -> list[Algorithm]:
        library, table = self._library, self._library.table
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, "MATMUL_PREF_MAX_WORKSPACE_BYTES", MAX_WORKSPACE_BYTES, "Q")
        if "REDUCTION_SCHEME_COMPUTE_TYPE" in table.lt:
            # The other schemes add partial sums in the output's type.
            exact = table.lt["REDUCTION_SCHEME_COMPUTE_TYPE"]
            self._set("MatmulPreference", preference, "MATMUL_PREF_REDUCTION_SCHEME_MASK", exact)
            for side, layout in zip("ABCD", self._operands, strict=True):
                self._set("MatmulPreference", preference, f"MATMUL_PREF_MIN_ALIGNMENT_{side}_BYTES", layout.alignment)

        results, count = ctypes.create_string_buffer(most * table.result_bytes), ctypes.c_int()
        problem = (library.handle, self._operation, *self._layouts, preference)
        status = library.attempt("MatmulAlgoGetHeuristic", *problem, most, results, ctypes.byref(count))
        if status in (table.statuses[name] for name in _NO_ALGORITHM):
            return []
        if status:
            raise library.error("MatmulAlgoGetHeuristic", status)
        result = struct.Struct(f"{table.algorithm_bytes}sQi")
        found = (result.unpack_from(results, i * table.result_bytes) for i in range(count.value))
        return [Algorithm(opaque, workspace) for opaque, workspace, failed in found if not failed]

    def _point_at(self, pointers: tuple[int, ...]) -> None:
        if pointers != self._pointers:
            gemm, self._pointers = self._gemm, pointers
            wanted = gemm.bias, gemm.scaling[1], gemm.scaling[0], gemm.scales_result
            for name, used, address in zip(("BIAS", "A_SCALE", "B_SCALE", "D_SCALE"), wanted, pointers, strict=True):
                if used:
                    self._describe(f"{name}_POINTER", address, "Q")

    def _layout(self, layout: Layout, rows: int, columns: int) -> int:
        contiguous, other = (columns, rows) if layout.row_major else (rows, columns)
        dtype = self._library.table.types[layout.dtype.name]
        described = self._create("MatrixLayout", dtype, contiguous, other, layout.leading)
        if self._gemm.batch > 1:
            self._set("MatrixLayout", described, "MATRIX_LAYOUT_BATCH_COUNT", self._gemm.batch)
            self._set("MatrixLayout", described, "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", layout.batch_stride, "q")
        return described

    def _create(self, kind: str, *args: int) -> int:
        created = self._library.create(f"{kind}Create", *args)
        weakref.finalize(self, self._library.functions[f"{kind}Destroy"], created).atexit = False
        return created

    def _describe(self, attribute: str, value: int, code: str = "i") -> None:
        self._set("MatmulDesc", self._operation, f"MATMUL_DESC_{attribute}", value, code)

    def _set(self, kind: str, described: int, attribute: str, value: int, code: str = "i") -> None:
        library, packed = self._library, struct.pack(code, value)
        if status := library.functions[f"{kind}SetAttribute"](
            described, library.table.lt[attribute], packed, len(packed)
        ):
            raise library.error(f"{kind}SetAttribute", status)
