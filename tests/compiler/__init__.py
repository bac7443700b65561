"""Tests of the IR, the passes and the CPU back end."""
