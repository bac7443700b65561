"""Running a program a block of rows at a time: under a memory limit, or shared among ranks.

The two differ only in where a chunk's far rows come from: the backing store, or another rank.
"""
