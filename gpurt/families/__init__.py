"""The host's side of what several ops share: the kernel families' tiles and structs, and NumPy's runner."""
