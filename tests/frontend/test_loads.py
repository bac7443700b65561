import numpy as np

import gdsl


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


def test_every_mapping_shares_out_all_edges():
    star = gdsl.Graph(np.arange(1, 500), np.zeros(499, int))
    x = np.ones((500, 8), np.float32)
    loads = gdsl.explain(total, star, x, device="cuda").kernels[0].loads
    assert set(loads) == {"auto", "thread", "warp", "block", "merge_path"}
    assert {load.sum() for load in loads.values()} == {499}
    assert loads["warp"].max() == 499 and loads["merge_path"].max() <= 16
    assert gdsl.explain(total, star, x, device="cpu").kernels[0].loads == {}
