"""Code generation: from a planned kernel to readable Numba source."""
