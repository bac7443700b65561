"""From a kernel of the plan to readable Numba source."""
