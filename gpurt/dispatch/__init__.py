"""Ops, plans, preferences, the autotuner, and the one path that every call takes, which starts in calls.py."""

from gpurt.dispatch.op import Op
from gpurt.dispatch.protocol import Implementation, Runner
