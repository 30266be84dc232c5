"""Where the tests find ROCm: the real one for compiling, and a stand-in for running if there is no AMD GPU."""

import importlib.util
import os
from pathlib import Path

import pytest

import gpurt as rt

HAS_BINDINGS = bool(importlib.util.find_spec("rocm") and importlib.util.find_spec("msgpack"))
USES_STAND_IN = HAS_BINDINGS and not rt.backends.hip.has_hardware()

# Remembered for the workers, which start after ROCM_PATH has been pointed at the stand-in.
REAL = Path(os.environ.setdefault("REAL_ROCM_PATH", os.environ.get("ROCM_PATH", "/opt/rocm")))

needs_real = pytest.mark.skipif(
    not HAS_BINDINGS or not (REAL / "lib" / "libhiprtc.so").exists(),
    reason="needs hip-python, and ROCm's hiprtc in ROCM_PATH, which .ci/run installs",
)
