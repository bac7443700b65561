"""Running a program a block of rows at a time: under a memory limit, or shared among ranks.

An edge has a *near* end, in the block being computed, and a *far* end. The two modes differ only in
where the far ends' rows come from: the backing store, or another rank.
"""
