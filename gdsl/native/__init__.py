"""Machine code: compiling Numba source, caching the result, and running it on threads."""
