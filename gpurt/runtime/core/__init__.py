"""Devices, streams, events, graphs, memory and its ordering. Nothing here knows of arrays or kernels."""
