"""Kernels of every linkage are found, under the names that their users type."""

import pytest
import rocm_setup

import gpurt as rt
from gpurt.jit import names

SOURCE = """
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B> using enable_if_t = typename enable_if<B>::type;
enum class Mode { a, b };
using Word = int;

namespace decoy { __device__ int in_c(int) { return 0; } }  // namespace n {
namespace n::deep { extern "C" __global__ void in_c(int* out) { *out = 1; } }
namespace n { extern "C" { __global__ void in_block(int* out) { *out = 2; } } }
static __global__ void is_static(int* out) { *out = 3; }
namespace { __global__ void unnamed(int* out) { *out = 4; } }
template <class T, unsigned N> __global__ enable_if_t<(N > 1)> chosen(T* out) { *out = N; }
template <short N, Mode M> static __global__ void typed(int* out) { *out = N + int(M); }
template __global__ void chosen<int, 5>(int*);
"""
INSTANCES = ["chosen<Word, 2 * SIZE>", "typed<6, Mode::b>", "chosen<int,6>"]
RESULTS = {"in_c": 1, "n::deep::in_c": 1, "in_block": 2, "is_static": 3, "unnamed": 4, "chosen<int,5>": 5}
RESULTS |= {" chosen < int, 5u > ": 5, "chosen<Word,2*SIZE>": 6, "chosen<int, 6>": 6, "typed<6, Mode::b>": 7}


def test_each_kernel_runs_under_each_of_its_names(device):
    for _ in range(2):  # The second comes from the cache.
        module, out = rt.compile(SOURCE, device=device, defines={"SIZE": 3}, names=INSTANCES), rt.zeros(1, "i4", device)
        assert len(module) == 7
        for name, expected in RESULTS.items():
            module[name].launch(1, 1, out)
            assert out.numpy()[0] == expected, name
    with pytest.raises(KeyError, match="pass a template's instance in names="):
        module["chosen<int, 7>"]
    assert 5 not in module


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("gfx942", marks=rocm_setup.needs_real)])
def test_the_real_compilers_give_the_same_names(arch, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    ours, theirs = (rt.compile(SOURCE, arch=each, defines={"SIZE": 3}, names=INSTANCES) for each in ("cpu", arch))
    assert [repr(theirs[name]) for name in RESULTS] == [repr(ours[name]) for name in RESULTS]


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
@pytest.mark.parametrize(("name", "message"), [("absent<int>", "absent"), ("helper<int>", "not a __global__")])
def test_a_name_must_be_a_kernel(arch, name, message):
    with pytest.raises(rt.CompileError, match=message):
        rt.compile("template <class T> __device__ void helper(T) {}", arch=arch, names=[name])


def test_a_spelling_that_fits_two_kernels_is_refused():
    module = rt.compile("template <auto N> __global__ void k() {}", device="cpu", names=["k<1>", "k<1u>"])
    assert module["k<1>"] is not module["k<1u>"]
    with pytest.raises(KeyError, match="the module has k<1>, k<1u>"):
        module["k< 1 >"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('namespace a { inline namespace b { extern "C" __global__ void k(); } }', "a::b::k"),
        ("namespace a { char c = '}'; auto s = \"}\"; /* } */ struct S { int k; }; KERNEL(k) {} }", "a::k"),
        ('namespace a { __global__ void k(); }\nnamespace b { extern "C" __global__ void k(); }', "b::k"),
        ('#define OPEN \\\n namespace a {\nusing namespace z; extern "C" __global__ void k() {}', "k"),
        ("PASTE(k_, 1)", "k"),
    ],
)
def test_the_namespace_of_a_c_kernel(text, expected):
    assert names.qualified("k", [text]) == expected


PUT = 'extern "C" __global__ void put(float* out, float value) { *out = 2 * value; }\n'
DECOY = "__device__ void put(float* out, int value) { *out = value; }\n"


@pytest.mark.parametrize(
    "source",
    [
        f'#define C extern "C"\n#define G __global__\nnamespace a {{ {DECOY} }}\n'
        + PUT.replace('extern "C" __global__', "C G"),
        f"namespace a {{\n{DECOY}#if 0\n{PUT}#endif\n#define END }}\nEND\n{PUT}",
        f"#ifdef WRAP\nnamespace a {{\n#endif\n{PUT}#ifdef WRAP\n}}\n#endif",
        f"{DECOY}namespace a {{ {PUT} }}",
    ],
    ids=["macros", "a decoy in the guessed namespace", "a dead namespace", "a global decoy"],
)
def test_a_wrong_guess_at_a_namespace_never_finds_another_function(source):
    rt.compile(source, device="cpu")["put"].launch(1, 1, out := rt.zeros(1, "float32", "cpu"), 3)
    assert out.numpy()[0] == 6
    assert repr(rt.compile(source, arch="sm_80")["put"]) == "Kernel(put(float32*, float32))"


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
@pytest.mark.parametrize("before", ["", DECOY])
def test_a_namespace_that_macros_hide_is_a_clear_error(arch, before):
    with pytest.raises(rt.CompileError, match="macros hide the namespace"):
        rt.compile(f"#define OPEN namespace a {{\n{before}OPEN {PUT} }}", arch=arch)


def test_functions_as_a_templates_arguments(device):
    source = """
    static __device__ int twice(int x) { return 2 * x; }
    template <int N> __device__ int plus(int x) { return x + N; }
    template <int (*first)(int), int (*then)(int)> static __global__ void k(int* x) { *x = then(first(*x)); }
    """
    name, x = "k<plus<3>, twice>", rt.zeros(1, "int32", device)
    rt.compile(source, device=device, names=[name])[name].launch(1, 1, x)
    assert x.numpy()[0] == 6
    assert repr(rt.compile(source, arch="sm_80", names=[name])[name]).endswith("twice>(int32*))")
