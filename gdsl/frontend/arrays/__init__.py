"""Traced arrays, and NumPy's operations on them. Nothing here knows of an interpreter."""

from gdsl.frontend.arrays import numpy_api  # noqa: F401  (it fills in `dispatch`)
