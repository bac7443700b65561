import pickle
import sys
from pathlib import Path

import numpy as np

import gdsl


def test_functions_that_release_0_1_0_pickled_still_load():
    held = pickle.loads(Path(__file__).with_name("functions-0.1.0.pickle").read_bytes())
    assert (held["reduction"], held["decorator"], held["seed"]) == (
        gdsl.mean,
        gdsl.vertex,
        gdsl.seed,
    )
    assert held["jit"](np.array([-1.0, 2.0])).tolist() == [0, 2]
    assert held["grad"](np.array(3.0)) == 1
    assert held["graph"].dst.tolist() == [1, 2]


def test_tracing_leaves_the_recursion_limit_as_it_was():
    def nested(x, depth):
        return nested(x, depth - 1) + 1 if depth else x

    before = sys.getrecursionlimit()
    sys.setrecursionlimit(700)
    try:
        assert gdsl.jit(lambda x: nested(x, 35))(np.zeros(1)) == 35
        assert sys.getrecursionlimit() == 700
    finally:
        sys.setrecursionlimit(before)
