"""Kernels of every linkage are found, under the names that their users type."""

import pytest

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


def test_nvrtc_gives_the_same_names():
    ours, theirs = (rt.compile(SOURCE, arch=arch, defines={"SIZE": 3}, names=INSTANCES) for arch in ("cpu", "sm_80"))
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
