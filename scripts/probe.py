#!/usr/bin/env python3
"""`gpurt probe`, straight from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

try:
    from gpurt.cli import main
except ModuleNotFoundError as error:
    raise SystemExit(f"gpurt needs {error.name}: run `pip install .` in this checkout, or scripts/demo") from None

raise SystemExit(main(["probe", *sys.argv[1:]]))
