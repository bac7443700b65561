"""Cut an optimised program into phases that each need only a few blocks of rows at a time.

`relations` makes every step between rows follow the edges of some graph, `phases` orders the work
between those steps, and `local` writes each phase as ordinary programs on one block or one chunk.
"""
