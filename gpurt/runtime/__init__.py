"""Devices, streams, memory, arrays and kernels.

These modules know each other, so they import one another whole. A name with a leading underscore is
hidden from users, not from the rest of the package.
"""

import importlib
import sys

try:
    importlib.import_module("gpurt.runtime.arrays")  # not every module of the cycle can be the first
except BaseException:
    # After Ctrl-C the finished modules would keep the unfinished ones, so the next attempt must start afresh.
    for name in [name for name in list(sys.modules) if name.startswith("gpurt.runtime.")]:
        del sys.modules[name]
    raise
