"""Users' own kernels: compiling them, and launching them on arrays."""
