"""Sources in files, what they include, and the compiler's options."""

import re
import shutil

import pytest

import gpurt as rt

PUT = 'extern "C" __global__ void put(int* out) { *out = VALUE; }\n'


def result(module, device="cpu"):
    out = rt.zeros(1, "int32", device)
    module["put"].launch(1, 1, out)
    return out.numpy()[0]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / next(iter(files))


TREE = {
    "src/put.cu": f'#include "math.h"\n#include <lib/a.h>\n#include "../other/b.h"\n#define VALUE (M + A + B)\n{PUT}',
    "src/math.h": "#pragma once\nconstexpr int M = 1;\n",
    "include/lib/a.h": '#include "common.h"\n#include "../../src/math.h"\n',
    "include/lib/common.h": "constexpr int A = 20;\n",
    "other/b.h": '#include "common.h"\n#if 0\n#include "../absent.h"\n#include "absent.h"\n#endif\n',
    "other/common.h": "constexpr int B = 300;\n",
}


def test_each_include_is_found_beside_its_file_or_in_the_folders(device, tmp_path):
    path = write(tmp_path, TREE)
    assert result(rt.compile(path, device=device, include_dirs=[tmp_path / "include"]), device) == 321


def test_nvrtc_finds_the_same_files(tmp_path):
    path = write(tmp_path, TREE | {"src/put.cu": TREE["src/put.cu"] + "static_assert(VALUE == 321);"})
    assert list(rt.compile(path, arch="sm_80", options=["-I", str(tmp_path / "include")])) == ["put"]


def test_the_key_has_every_files_content_and_not_its_place(tmp_path, cache_dir):
    def compiled(root):
        module = rt.compile(root / "src/put.cu", device="cpu", options=[f"-I{root}/include"])
        return module.from_cache, result(module)

    write(first := tmp_path / "first", TREE)
    shutil.copytree(first, moved := tmp_path / 'odd "name> $(x)')
    assert [compiled(first), compiled(moved)] == [(False, 321), (True, 321)]
    write(moved, {"other/common.h": "constexpr int B = 500;\n"})
    assert compiled(moved) == (False, 521)


def test_text_can_include_from_the_disk_and_given_headers_come_first(tmp_path):
    write(tmp_path, {"a.h": "#define A 1", "b.h": "#define B 20", "c.h": "#define C 300"})
    source = f'#include "a.h"\n#include "b.h"\n#if __has_include("{tmp_path}/c.h")\n#include "{tmp_path}/c.h"\n#endif\n'
    options = {"include_dirs": [str(tmp_path)], "headers": {"a.h": "#define A 2"}, "defines": {"VALUE": "A + B + C"}}
    assert result(rt.compile(source + PUT, device="cpu", **options)) == 322


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
def test_files_from_windows_are_the_same_files(tmp_path, arch, cache_dir):
    files = {"put.cu": f'#include "value.h"\n{PUT}', "value.h": "#define VALUE \\\n 7 // größer\n"}
    rt.compile(write(tmp_path / "plain", files), arch=arch)
    windows = {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in files.items()}
    assert rt.compile(write(tmp_path / "windows", windows), arch=arch).from_cache


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["put.cu", "value.h"])
def test_a_file_that_is_not_utf_8_is_named(tmp_path, name, encoding):
    files = {"put.cu": '#include "value.h"\n', "value.h": ""}
    files[name] = ("// size\n" if encoding == "utf-16-le" else "// größer\n").encode(encoding)
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path / name))} .*UTF-8"):
        rt.compile(write(tmp_path, files), device="cpu")


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
def test_an_error_names_the_file_and_quotes_the_line(tmp_path, arch):
    source = "// first\n__global__ void k() {\n  extern __shared__\n  int memory[];\n  missing_name(1, 2);\n}\n"
    in_header = {"outer.cu": '\n#include "inner.h"', "inner.h": source}
    cases = {"kernel.c": source, "mine.cu": write(tmp_path, {"mine.cu": source}), "inner.h": write(tmp_path, in_header)}
    for name, given in cases.items():
        with pytest.raises(rt.CompileError) as caught:
            rt.compile(given, arch=arch, defines={"A": 1})
        assert re.search(rf"{name}\w*[:(]5\b.*\n.*missing_name\(1, 2\);", caught.value.log)


def test_macros_among_the_options_do_not_rewrite_gpurts_templates(device):
    source = "#include <cuda_bf16.h>\n#define VALUE TWICE(T(N) + ON)\n#ifdef GONE\n#error\n#endif\n"
    options = ["-DT=int", "-D", "N=20", "--define-macro=ON", "-DTWICE(x)=2 * (x)", "-DGONE", "-UGONE"]
    assert result(rt.compile(source + PUT, device=device, options=options), device) == 42


@pytest.mark.parametrize(("options", "year"), [([], 2017), (["--std", "c++14"], 2017), (["--std=c++20"], 2020)])
def test_the_standard(options, year):
    for arch in ("cpu", "sm_80"):
        assert (
            "warning" not in rt.compile(f"static_assert(__cplusplus / 100 == {year});", arch=arch, options=options).log
        )


def test_fast_math_keeps_nans_and_leaves_the_hosts_subnormals_alone(device):
    source = 'extern "C" __global__ void put(int* out) { float zero = *out; *out = isnan(zero / zero); }'
    assert result(rt.compile(source, device=device, options=["--use_fast_math"]), device) == 1
    assert float.fromhex("0x1p-1030") / 2 > 0


def test_an_option_stays_text_and_the_compiler_reports_one_that_it_lacks(tmp_path):
    for arch in ("cpu", "sm_80"):
        with pytest.raises(rt.CompileError, match="no-such"):
            rt.compile("", arch=arch, options=[f"--no-such; touch {tmp_path}/hit"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"source": "kernels/sum.cu"}, rt.CompileError, r"pathlib.Path\('kernels/sum.cu'\)"),
        ({"options": "-O2"}, TypeError, r"such as \['-O2'\]"),
        ({"options": [2]}, TypeError, "strings"),
        ({"options": ["-DA=1\n#error"]}, ValueError, "single line"),
        ({"options": ["-I"]}, ValueError, "needs a value"),
        ({"options": ["-arch=sm_80"]}, ValueError, "arch="),
        ({"options": ["--pre-include=a.h"]}, ValueError, "use #include"),
        ({"names": "k<int>"}, TypeError, "a list"),
        ({"include_dirs": "/usr"}, TypeError, "a list"),
        ({"include_dirs": ["/no/such/folder"]}, ValueError, "not a folder"),
        ({"arch": "sm_80", "options": ["-dlto"]}, rt.CompileError, "no cubin"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        rt.compile(**{"source": "", "arch": "cpu", **given})


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.cu"):
        rt.compile(tmp_path / "absent.cu", device="cpu")


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
def test_the_order_of_the_search(arch, tmp_path):
    headers = {"a/x.h": '#include "c.h"\n#include <d.h>', "a/c.h": "#define C 2", "c.h": "#define C 1"}
    headers |= {"a/d.h": "#define D 2", "d.h": "#define D 1"}
    source = '#include "a/x.h"\n#include "math.h"\nstatic_assert(C == 2 && D == 1 && OWN_PI > 3);'
    path = write(tmp_path, {"k.cu": source, "math.h": "#pragma once\n#include <math.h>\n#define OWN_PI M_PI"})
    assert not rt.compile(path, arch=arch, headers=headers)


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_file_that_a_macro_names_is_in_the_key(arch, is_absolute, tmp_path):
    path = write(tmp_path, {"k.cu": "#include CONFIG\nstatic_assert(VALUE == 1);", "config.h": "#define VALUE 1"})
    defines = {"CONFIG": f'"{tmp_path}/config.h"' if is_absolute else '"config.h"'}
    rt.compile(path, arch=arch, defines=defines)
    write(tmp_path, {"config.h": "#define VALUE 2"})
    with pytest.raises(rt.CompileError, match="static assertion"):
        rt.compile(path, arch=arch, defines=defines)
