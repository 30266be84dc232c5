"""Imports parts of gpurt on first use."""

import importlib
import os
import threading
from typing import Any

# Python locks each module separately, so two threads that enter a package or a cycle at different points
# can deadlock, or see half a module. A fork waits too, since its child could never finish the import.
importing = threading.RLock()
os.register_at_fork(before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release)


def load(module: str, name: str) -> Any:
    """``from gpurt.<module> import <name>``, one thread at a time."""
    with importing:
        return getattr(importlib.import_module(f"gpurt.{module}"), name)
