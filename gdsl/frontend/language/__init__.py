"""Vertices and edges, loops and reductions over edges, and the literal run."""
