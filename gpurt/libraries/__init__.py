"""Bindings and handles for the vendors' libraries, through ctypes and on raw pointers."""
