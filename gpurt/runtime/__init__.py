"""Devices, streams, memory, arrays and kernels.

These modules know each other, so they import one another whole. A name with a leading underscore is
hidden from users, not from the rest of the package.
"""
