"""docs/api.md is current, and has every public name that Python itself finds."""

import builtins
import importlib
import inspect
import re

import numpy as np
import pytest

import gpurt as rt
from scripts import api

# The types in signatures that a reader knows without the page.
WELL_KNOWN = {
    *dir(builtins),
    *("Any", "Callable", "ContextManager", "Iterable", "Mapping", "Self", "Sequence"),
    *("Tensor", "ctypes", "jax", "np", "os", "torch"),
}


def entries(*modules):
    found = [entry for module in modules for topic in api.topics(module).values() for entry in topic]
    return {each.name: each for entry in found for each in (entry, *entry.members)}


ENTRIES = entries(*api.TOPICS)


def test_the_page_is_current():
    assert api.PAGE.read_text("utf-8") == api.render(), "run `python scripts/api.py`"


def test_every_public_name_has_a_docstring():
    assert [name for name, entry in ENTRIES.items() if not entry.docstring] == []


def test_a_class_describes_each_of_its_attributes():
    pairs = [(entry, attribute) for entry in ENTRIES.values() for attribute in entry.attributes]
    assert [f"{entry.name}.{name}" for entry, name in pairs if f"``{name}``" not in entry.docstring] == []


def test_the_page_explains_every_type_in_a_signature():
    classes = {name.rpartition(".")[2] for name, entry in ENTRIES.items() if entry.is_class}
    signatures = re.sub(r'".*?"', "", "\n".join(entry.signature for entry in ENTRIES.values()))
    types = set(re.findall(r"(?:: |-> |\| |\[|, )([A-Za-z]\w*)\b(?!:)", signatures))
    assert types - WELL_KNOWN - classes == set(api.GLOSSARY)


def test_each_link_leads_to_one_heading():
    page = api.render()
    anchors = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in re.findall(r"(?m)^#+ (.*)", page)]
    assert {anchors.count(target) for target in re.findall(r"\]\(#(.*?)\)", page)} == {1}


@pytest.mark.parametrize("names", ["", "ragged_dot ragged_dot", "ragged_dot arguments"])
def test_each_export_must_be_in_one_topic(names, monkeypatch):
    monkeypatch.setitem(api.TOPICS, "gpurt.jax", {"Ops": names})
    with pytest.raises(ValueError, match=r"must list each export of gpurt\.jax once"):
        api.render()


@pytest.mark.parametrize("name", api.TOPICS)
def test_the_parsed_functions_are_those_at_run_time(name):
    if framework := {"gpurt.torch": "torch", "gpurt.jax": "jax.numpy"}.get(name):  # tests/jax would pass for jax.
        pytest.importorskip(framework, reason=f"needs {framework}, which --full installs")
    module = importlib.import_module(name)
    assert api.exports(name) == set(module.__all__)
    for export in module.__all__:
        if inspect.isfunction(function := getattr(module, export)):
            entry = ENTRIES[f"{name}.{export}"]
            assert entry.docstring == inspect.getdoc(function)
            assert re.findall(r"(\w+): ", entry.signature) == list(inspect.signature(function).parameters)


def test_the_parsed_members_are_those_at_run_time():
    device, x = rt.device("cpu"), np.ones((2, 2), np.float32)
    module = rt.compile("__global__ void nothing() {}", device=device)
    with (stream := device.stream()).capture() as graph:
        pass
    instances = [
        *(device, device.info, device.allocate(1), stream, stream.record(), graph, module, module["nothing"]),
        *(rt.asarray(x), rt.quantize(x, "float8_e4m3fn"), rt.plan(rt.matmul, x, x), rt.probe(), rt.Timing(1, 1)),
        *(getattr(rt, name)("message") for name in rt.__all__ if name.endswith("Error")),
    ]
    classes = {name for name in rt.__all__ if inspect.isclass(getattr(rt, name))}
    assert {type(each).__name__ for each in instances} == classes
    for instance in instances:
        entry = ENTRIES[f"gpurt.{type(instance).__name__}"]
        foreign = [base for base in type(instance).__mro__ if not base.__module__.startswith("gpurt.")]
        found = set(dir(instance)).difference(*map(dir, foreign))
        listed = {*entry.attributes, *(member.name.rpartition(".")[2] for member in entry.members)}
        assert set(filter(api.is_public, found)) == listed - {"__call__"}
