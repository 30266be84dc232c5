"""Users' own kernels: compiling or loading them, launching them on arrays, and timing them."""
