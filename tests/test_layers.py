import ast

import pytest
from support import ROOT, run_python

import gpurt as rt
from gpurt.catalog import OPS
from gpurt.dispatch import registry

LAYERS = [
    {"version", "errors", "settings", "dtypes", "layout", "symbols", "bounded", "catalog", "forks", "lazy", "private"},
    {"backends"},
    {"libraries"},
    {"jit"},
    {"runtime.core"},
    {"runtime.launch"},
    {"runtime.arrays"},
    {"runtime.kernels"},
    {"runtime"},
    {"operands"},
    {"dispatch"},
    {"families"},
    {"ops"},
    {"__init__"},
    {"torch", "jax", "cli", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
MODULES = sorted(path.relative_to(ROOT / "gpurt") for path in (ROOT / "gpurt").rglob("*.py"))
REACHES_DOWN = {("runtime/core/memory.py", "runtime.arrays")}  # for the released Buffer.view


def layer_of(parts):
    return next((name for name in (".".join(parts[:2]), *parts[:1]) if name in RANK), "__init__")


def tree(path):
    return ast.parse((ROOT / "gpurt" / path).read_text())


def imports(path):
    for node in ast.walk(tree(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_a_layer_imports_only_from_those_above_it():
    for path in MODULES:
        layer = layer_of(path.with_suffix("").parts)
        for package, *rest in imports(path):
            if package == "gpurt" and (str(path), layer_of(rest)) not in REACHES_DOWN:
                assert RANK[layer_of(rest)] <= RANK[layer], f"{path} imports {rest}"
            assert package not in ("cuda", "hip") or layer == "backends", f"{path} imports {package}"
            assert package != "rich" or layer == "cli" or path.stem == "progress", f"{path} imports rich"


def test_ops_holds_only_ops():
    found = {path.parts[1] for path in MODULES if path.parts[0] == "ops"}
    assert found == {"__init__.py", *(module.split(".")[1] for module in OPS.values())}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("path", [path for path in MODULES if path.name != "private.py"], ids=str)
def test_a_name_with_an_underscore_belongs_to_its_module(path):
    """Subclasses may use their bases' names. NamedTuple's methods and CDLL's ``_handle`` only look private."""
    nodes = list(ast.walk(tree(path)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {"_replace", "_asdict", "_fields", "_make"}
    own |= {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert not {node.attr for node in attributes if is_private(node.attr)} - {"_handle"} - own
    assert not [parts for parts in imports(path) if any(map(is_private, parts))]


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


def test_without_cuda_python_finding_the_device_reads_no_package_metadata():
    code = "import sys; sys.modules['cuda'] = None; import gpurt; gpurt.device(); print(*sys.modules)"
    assert "gpurt.backends.cuda.mixes" not in run_python(code, CUDA_VISIBLE_DEVICES="").split()


def loaded_by(use):
    return set(run_python(f"import sys, gpurt as rt; {use}; print(*sys.modules)").split())


def test_importing_loads_no_layer():
    own = {name for name in loaded_by("dir(rt), hasattr(rt, 'absent')") if name.startswith("gpurt.")}
    assert own == {"gpurt.catalog", "gpurt.errors", "gpurt.lazy", "gpurt.version"}


@pytest.mark.parametrize(
    ("use", "wanted"),
    [
        ("rt.device('cpu')", set()),
        ("rt.conv3d", {"conv3d"}),
        ("rt.prefer('top_k', 'portable')", {"top_k"}),
        ("rt.ragged_dot", {"ragged_dot", "quantize"}),
    ],
)
def test_one_op_does_not_load_the_others(use, wanted):
    loaded = loaded_by(use)
    assert {name for name in OPS if f"gpurt.ops.{name}" in loaded} == wanted


def test_the_public_names_are_the_same_for_type_checkers_and_at_run_time():
    declared = {name: ".".join(module) for *module, name in imports("__init__.py") if name in rt.__all__}
    everything = {}
    exec("from gpurt import *", everything)
    assert declared == {name: everything[name].__module__ for name in rt.__all__}
    assert set(rt.__all__) <= set(vars(rt))  # so that later uses are plain look-ups
    assert set(rt.__all__) <= set(run_python("import gpurt; print(*dir(gpurt))").split())
    assert [op.name for op in registry.all_ops()] == list(OPS)


@pytest.mark.parametrize("layer", ["runtime", "operands", "dispatch", "families", "ops"])
@pytest.mark.full
def test_any_module_can_be_imported_first(layer):
    """Python starts with a module's packages, so only one in each package needs to be tried."""
    last = {path.parent: path for path in MODULES if path.parts[0] == layer and path.stem != "__init__"}
    run_python(f"""
        import importlib, sys
        for module in {[".".join(("gpurt", *path.with_suffix("").parts)) for path in last.values()]}:
            importlib.import_module(module)
            for name in [name for name in sys.modules if name.startswith("gpurt")]:
                del sys.modules[name]
    """)


def test_threads_may_race_for_the_first_use():
    run_python("""
        import sys, threading, gpurt as rt
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        start = threading.Barrier(len(rt.__all__))
        def use(name):
            start.wait()
            return getattr(rt, name).__name__
        assert list(ThreadPoolExecutor(start.parties).map(use, rt.__all__)) == rt.__all__
    """)


@pytest.mark.parametrize("module", ["runtime.arrays.copies", "dispatch.plans", "ops.ragged_dot.portable"])
def test_an_interrupted_first_use_can_be_repeated(module):
    run_python(f"""
        import contextlib, sys, numpy as np, gpurt as rt
        class Interrupter:
            def find_spec(self, name, *_):
                if name == "gpurt.{module}":
                    sys.meta_path.remove(self)
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, Interrupter())
        with contextlib.suppress(KeyboardInterrupt):
            rt.ragged_dot
        assert not isinstance(sys.meta_path[0], Interrupter)
        assert rt.ragged_dot(np.ones((1, 2), "f4"), np.ones((1, 2, 1), "f4"), [1]).numpy() == 2
    """)
