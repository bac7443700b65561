"""Devices, buffers, and running a program's kernels."""
