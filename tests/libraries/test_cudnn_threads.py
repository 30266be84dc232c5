"""cuDNN's rule that no two threads use a handle at once."""

import threading
from types import SimpleNamespace

from gpurt.libraries.cudnn_graph import Graph


def test_a_graph_is_planned_under_its_handles_lock():
    lock, held = threading.Lock(), []

    def call(name, *arguments):
        held.append(lock.locked())
        if name == "BackendGetAttribute":
            arguments[4]._obj.value = 1  # the count of values

    Graph(SimpleNamespace(handle=1, lock=lock, call=call)).plan()
    assert held
    assert all(held)
    assert not lock.locked()
