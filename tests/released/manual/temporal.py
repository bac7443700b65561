import numpy as np

from gdsl.temporal import DynamicGraph, position_counts

graph = DynamicGraph(alpha=0.1)
graph.insert(0, 1, 12)
graph.insert([0, 0, 1], [2, 3, 4], [15, 19, 3])  # in any order of time
graph.delete(0, 3, 19)

walks = graph.walks([0], [15], count=8, length=3, seed=0)
assert walks.nodes[0, 0].tolist() == [0, 1, 4, -1]  # the event at 15 is not before 15
assert walks.times[0, 0].tolist() == [15, 12, 3, 3]
assert walks.events[0, 0].tolist() == [0, 3, -1]


for start in (16, 20):
    walks = graph.walks([0, 1], [start, start + 3], count=8, seed=start, method="pooled")
    assert (walks.times[:, :, 1:] < start).all()
graph.reset_pool()  # before going back in time, as for a new epoch


counts = position_counts(graph.walks([0], [15], count=8), graph.walks([1], [15], count=8))
dense = counts.counts[counts.index]
assert dense.shape == (1, 2, 8, 3, 2, 3)  # query, end, walk, position, and the two count vectors
assert np.array_equal(dense[0, 0, 0, 0, 0], [8, 0, 0])
