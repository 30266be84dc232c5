import ast

import pytest
from support import ROOT, run_python

LAYERS = [
    {"version", "errors", "settings", "dtypes", "layout", "bounded"},
    {"backends"},
    {"libraries"},
    {"jit"},
    {"runtime"},
    {"ops"},
    {"report"},
    {"__init__"},
    {"torch", "jax", "cli", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = sorted(path.relative_to(ROOT / "gpurt") for path in (ROOT / "gpurt").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse((ROOT / "gpurt" / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_a_layer_imports_only_from_those_above_it():
    for path in MODULES:
        layer = path.parts[0].removesuffix(".py")
        for package, *rest in imports(path):
            if package == "gpurt":
                assert RANK[rest[0] if rest else "__init__"] <= RANK[layer], f"{path} imports {rest}"
            assert package not in ("cuda", "hip") or layer == "backends", f"{path} imports {package}"
            assert package != "rich" or layer == "cli", f"{path} imports rich"


@pytest.mark.parametrize("use", ["", "gpurt.ragged_dot(np.ones((2, 2), 'f4'), np.ones((1, 2, 2), 'f4'), [2])"])
def test_importing_or_using_the_cpu_loads_nothing_heavy(use):
    loaded = run_python(f"""
        import sys, numpy as np, gpurt
        {use}
        print(*{{name.split(".")[0] for name in sys.modules}})
        print(*{{line.split("/")[-1].split(".so")[0] for line in open("/proc/self/maps")}})
    """).split()
    assert "gpurt" in loaded
    heavy = {"cuda", "hip", "torch", "jax", "rich", "ml_dtypes", "libcuda", "libnvrtc", "libcublas", "libamdhip64"}
    assert not heavy & set(loaded)
