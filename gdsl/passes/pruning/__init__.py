"""Compute each value only for the rows that matter, as before `model(graph, x)[ids]`."""
