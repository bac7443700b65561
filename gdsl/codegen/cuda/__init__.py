"""CUDA code generation. Importing this package needs nothing from the `cuda` extra."""
