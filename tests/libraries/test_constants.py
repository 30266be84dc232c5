"""The bindings are held against NVIDIA's headers and against hip-python, which is generated from AMD's."""

import ctypes
import dataclasses
import importlib.metadata
import os
import re
import shlex
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from gpurt import dtypes
from gpurt.backends.cuda import driver, functions, loading, tensor_map
from gpurt.libraries import tables
from gpurt.libraries.blas import Blas
from gpurt.libraries.blaslt import BlasLt
from gpurt.libraries.gemm import Gemm, Layout

TYPES = {"float16": "R_16F", "bfloat16": "R_16BF", "float32": "R_32F", "float64": "R_64F"}
TYPES |= {"complex64": "C_32F", "complex128": "C_64F", "float8_e4m3fn": "R_8F_E4M3", "float8_e5m2": "R_8F_E5M2"}
TYPES |= {"float8_e4m3fnuz": "R_8F_E4M3_FNUZ", "float8_e5m2fnuz": "R_8F_E5M2_FNUZ"}
ATTRIBUTE_KINDS = {"MatmulDesc": "MATMUL_DESC_", "MatrixLayout": "MATRIX_LAYOUT_", "MatmulPreference": "MATMUL_PREF_"}
VALUE_TYPE = r"u?int(?:32|64)_t|void ?\*"

LETTERS = """
template <class T> constexpr char letter() {
  if (std::is_pointer_v<T>) return 'p';
  if (!std::is_integral_v<T> && !std::is_enum_v<T>) return '?';
  return sizeof(T) == 4 ? 'i' : sizeof(T) != 8 ? '?' : std::is_signed_v<T> ? 'l' : 'z';
}
template <class... T> std::string letters(void (*)(T...)) { return {letter<T>()...}; }
"""


class Nvidia:
    """Answers by compiling against the headers."""

    BACKEND, TYPE_PREFIX = "cuda", "CUDA"
    WHEELS = ("nvidia-cublas", "nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl")

    def __init__(self, folder):
        try:
            wheels = [importlib.metadata.distribution(name) for name in self.WHEELS]
        except importlib.metadata.PackageNotFoundError as error:
            pytest.skip(f"needs the headers in {error.name}, which --full installs")
        self.includes = [Path(wheel.locate_file("nvidia/cu13/include")) for wheel in wheels]
        self.text = "".join((self.includes[0] / name).read_text() for name in ("cublas_api.h", "cublasLt.h"))
        self.program = folder / "facts"

    def _print(self, expressions):
        headers = ("cublasLt.h", "cublas_v2.h", "cuda.h", "cstddef", "iostream", "string", "type_traits")
        source = "".join(f"#include <{name}>\n" for name in headers) + LETTERS
        source += "int main() {\n" + "".join(f"std::cout << {each} << '\\n';\n" for each in expressions) + "}"
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        options = ["-std=c++17", "-w", *(f"-I{each}" for each in self.includes), "-o", self.program]
        subprocess.run([*compiler, *options, "-xc++", "-"], input=source, text=True, check=True)
        return subprocess.check_output([self.program], text=True).splitlines()

    def values(self, names):
        return [int(each) for each in self._print(f"static_cast<long>({name})" for name in names)]

    def result_layout(self):
        result = "cublasLtMatmulHeuristicResult_t"
        offsets = [f"offsetof({result}, {field})" for field in ("algo", "workspaceSize", "state")]
        return self.values(["sizeof(cublasLtMatmulAlgo_t)", f"sizeof({result})", *offsets])

    def parameters(self, symbol):
        """Of the first declaration. Later ones are overloads for C++."""
        found = re.search(rf"CUBLASWINAPI\s+{symbol}\(([^)]*)\)", self.text)
        return found and found[1]

    def letters(self, parameter_lists):
        return self._print(f"letters(static_cast<void (*)({each})>(nullptr))" for each in parameter_lists)

    def value_type(self, attribute):
        comment = self.text[: re.search(rf"^\s*{attribute} =", self.text, re.MULTILINE).start()].rpartition("/**")[2]
        return re.findall(VALUE_TYPE, comment)[-1]


class Amd:
    """Answers from hip-python's modules, and from the C declarations that come with them."""

    BACKEND, TYPE_PREFIX = "hip", "HIP"

    def __init__(self, folder):
        names, reason = ("hip", "hipblas", "hipblaslt"), "needs hip-python[libraries], which --full installs"
        self.modules = [pytest.importorskip(f"rocm.bindings.{name}", reason=reason) for name in names]
        self.lt = self.modules[-1]
        paths = (Path(each.__file__).with_name(f"cy{name}.pxd") for each, name in zip(self.modules, names, strict=True))
        self.text = "".join(path.read_text() for path in paths)

    def _enums(self):
        return [each for module in self.modules for each in vars(module).values() if hasattr(each, "__members__")]

    def values(self, names):
        known = {name: int(value) for each in self._enums() for name, value in each.__members__.items()}
        return [known.get(name) for name in names]

    def result_layout(self):
        algorithm_bytes = self.lt.hipblasLtMatmulAlgo_t().c_sizeof()
        result_bytes = self.lt.hipblasLtMatmulHeuristicResult_t().c_sizeof()
        memory = (ctypes.c_char * result_bytes)()
        result = self.lt.hipblasLtMatmulHeuristicResult_t.fromObj(ctypes.addressof(memory))
        result.workspaceSize, result.state = 0x77, self.modules[1].hipblasStatus_t(1)
        offsets = int(result.algo) - ctypes.addressof(memory), memory.raw.index(0x77), memory.raw.index(1)
        return [algorithm_bytes, result_bytes, *offsets]

    def parameters(self, symbol):
        found = re.search(rf"^cdef hipblasStatus_t {symbol}\(([^)]*)\)", self.text, re.MULTILINE)
        return found and found[1]

    def letters(self, parameter_lists):
        known = {"int": "i", "int64_t": "l", "uint64_t": "z", "size_t": "z"}
        known |= dict.fromkeys(re.findall(r"def enum (\w+):", self.text), "i")
        known |= dict.fromkeys(re.findall(r"ctypedef \w+ \* (\w+)", self.text), "p")
        return [
            "".join("p" if "*" in each else known[each.split()[-2]] for each in parameters.split(","))
            for parameters in parameter_lists
        ]

    def value_type(self, attribute):
        owner = next(each for each in self._enums() if attribute in each.__members__)
        return re.search(rf"{attribute}:\s+.*Data type: ``({VALUE_TYPE})", owner.__doc__)[1]


@pytest.fixture(scope="module", params=[Nvidia, Amd])
def vendor(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("vendor"))


@pytest.fixture
def table(vendor):
    return tables.BY_BACKEND[vendor.BACKEND]


def test_no_table_or_field_goes_unchecked():
    assert set(tables.BY_BACKEND) == {Nvidia.BACKEND, Amd.BACKEND}
    checked = {"prefix", "types", "statuses", "blas", "lt", "algorithm_bytes", "result_bytes"}
    in_no_header = {"title", "handles_own_memory", "lt_refuses", "lt_no_algorithm", "lt_first_version"}
    assert {field.name for field in dataclasses.fields(tables.Table)} <= checked | in_no_header


def test_constants(vendor, table):
    prefix = table.prefix.upper()
    ours = {f"{vendor.TYPE_PREFIX}_{TYPES[name]}": value for name, value in table.types.items()}
    ours |= {f"{prefix}_{key}": value for key, value in (*table.statuses.items(), *table.blas.items())}
    ours |= {f"{prefix}LT_{key}": value for key, value in table.lt.items()}
    shared = {key: value for key, value in table.blas.items() if key.startswith("POINTER_MODE")}
    ours |= {f"{prefix}LT_{key}": value for key, value in shared.items()}
    assert ours == dict(zip(ours, vendor.values(ours), strict=True))


def test_the_layout_of_a_heuristic_result(vendor, table):
    offsets = 0, table.algorithm_bytes, table.algorithm_bytes + 8
    assert vendor.result_layout() == [table.algorithm_bytes, table.result_bytes, *offsets]


def test_the_cuda_drivers_constants(tmp_path):
    ours = {
        "CU_STREAM_NON_BLOCKING": driver._NON_BLOCKING,
        "CU_EVENT_DISABLE_TIMING": driver._DISABLE_TIMING,
        "CUDA_ERROR_NOT_READY": driver._NOT_READY,
        "reinterpret_cast<long>(CU_STREAM_PER_THREAD)": driver._PER_THREAD_STREAM,
        "CUDA_ERROR_OUT_OF_MEMORY": loading._OUT_OF_MEMORY,
        "CUDA_ERROR_NOT_INITIALIZED": loading._NOT_INITIALIZED,
        "sizeof(CUtensorMap)": tensor_map.NBYTES,
        "CUDA_ERROR_INVALID_VALUE": driver._INVALID_VALUE,
        "CUDA_ERROR_NOT_FOUND": driver._NOT_FOUND,
        "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED": driver._ALREADY_ENABLED,
        "CU_LAUNCH_ATTRIBUTE_COOPERATIVE": functions._COOPERATIVE,
        "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION": functions._CLUSTER_DIMENSION,
        "sizeof(CUlaunchAttribute)": functions._ATTRIBUTE.size,
        "offsetof(CUlaunchAttribute, value)": functions._ATTRIBUTE.pack(0, 1, 0, 0).index(1),
    }
    bad_images = ["INVALID_IMAGE", "NO_BINARY_FOR_GPU", "INVALID_PTX", "UNSUPPORTED_PTX_VERSION", "INVALID_SOURCE"]
    bad_images += ["SHARED_OBJECT_SYMBOL_NOT_FOUND", "SHARED_OBJECT_INIT_FAILED"]
    ours |= {f"CUDA_ERROR_{name}": value for name, value in zip(bad_images, sorted(loading._BAD_IMAGES), strict=True)}
    for name, value in tensor_map._DATA_TYPES.items():
        ours[f"CU_TENSOR_MAP_DATA_TYPE_{'TFLOAT32' if name == 'tf32' else name.upper()}"] = value
    ours |= {f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}": value for size, value in tensor_map._UNSIGNED_TYPES.items()}
    ours |= {f"CU_TENSOR_MAP_SWIZZLE_{f'{at}B' if at else 'NONE'}": value for at, value in tensor_map._SWIZZLES.items()}
    assert ours == dict(zip(ours, Nvidia(tmp_path).values(ours), strict=True))


def test_the_layout_of_a_launch_configuration(tmp_path):
    fields = {f"{part}Dim{axis}": "I" for part in ("grid", "block") for axis in "XYZ"}
    fields |= {"sharedMemBytes": "I", "hStream": "P", "attrs": "P", "numAttrs": "I"}
    size, *offsets = Nvidia(tmp_path).values(
        ["sizeof(CUlaunchConfig)", *(f"offsetof(CUlaunchConfig, {field})" for field in fields)]
    )
    for codes, given in ((functions._PLAIN_CONFIG, 8), (functions._CONFIG, 10)):
        packed = struct.pack(f"={codes}", *range(1, given + 1))
        assert len(packed) == size
        read = [struct.unpack_from(code, packed, at)[0] for code, at in zip(fields.values(), offsets, strict=True)]
        assert read == [*range(1, given + 1), 0, 0][:10]


def test_parameter_lists(vendor, table):
    ours = {
        table.prefix + kind.SUFFIX + name: each for kind in (Blas, BlasLt) for name, each in kind.SIGNATURES.items()
    }
    if table.lt_first_version is None:
        del ours[f"{table.prefix}LtGetVersion"]  # never called
    else:
        del ours[f"{table.prefix}LtMatmulAlgoCheck"]  # used only where it exists
    declared = {symbol: vendor.parameters(f"{symbol}_v2") or vendor.parameters(symbol) for symbol in ours}
    assert [symbol for symbol in ours if not declared[symbol]] == []
    assert ours == dict(zip(ours, vendor.letters(declared.values()), strict=True))


def attribute_sizes_sent(backend_name, table):
    """(key, bytes) for each attribute that is set for a product with everything that this vendor's table has."""
    sent = set()

    def function(symbol):
        def record(*args):
            if symbol.endswith("Create_v2"):
                args[0]._obj.value = 16
            if symbol.endswith("SetAttribute_v2"):
                start = next(start for kind, start in ATTRIBUTE_KINDS.items() if kind in symbol)
                (key,) = (key for key, value in table.lt.items() if key.startswith(start) and value == args[1])
                assert len(args[2]) == args[3]
                sent.add((key, args[3]))
            return 0

        return record

    lib = mock.MagicMock(**{"__getitem__.side_effect": function})
    backend = SimpleNamespace(NAME=backend_name, library=lambda name: SimpleNamespace(path=name, version=""))
    with mock.patch("ctypes.CDLL", return_value=lib):
        handle = BlasLt(backend, SimpleNamespace(call_library=lambda function, *args: function(*args)))
    layout = Layout(dtypes.FLOAT32, row_major=True, leading=16, batch_stride=256, alignment=16)
    scaling = "row" if "MATMUL_DESC_A_SCALE_MODE" in table.lt else "tensor"
    extras = {"scaling": (scaling, scaling), "scalars_on_device": "MATMUL_DESC_POINTER_MODE" in table.lt}
    extras["scales_result"] = "MATMUL_DESC_D_SCALE_POINTER" in table.lt
    handle.algorithms(Gemm(2, 16, 16, 16, layout, layout, layout, bias=dtypes.FLOAT32, **extras), 1)
    return sent


def test_attribute_sizes(vendor, table):
    keys = (key for key in table.lt if key.startswith(tuple(ATTRIBUTE_KINDS.values())))
    documented = {key: vendor.value_type(f"{table.prefix.upper()}LT_{key}") for key in keys}
    expected = {(key, 4 if "32" in name else 8) for key, name in documented.items()}
    assert attribute_sizes_sent(vendor.BACKEND, table) == expected
