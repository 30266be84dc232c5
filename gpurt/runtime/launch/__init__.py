"""Loaded code, and the launches of gpurt's own kernels."""
