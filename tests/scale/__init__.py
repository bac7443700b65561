"""Streaming under a memory limit, and the ring."""
