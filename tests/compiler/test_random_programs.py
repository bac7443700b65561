"""A short run of the random programs. `fuzz.py` says how to make a long one."""

import pytest

from compiler import fuzz
from gdsl.ir import elementwise as ew
from gdsl.passes import pipeline


@pytest.mark.parametrize("seed", range(36))
def test_every_level_agrees(seed, tmp_path):
    fuzz.check(seed, tmp_path, "cpu" if seed < 10 else None)


def test_a_wrong_rule_is_found(tmp_path, monkeypatch):
    def wrong(node):
        return ew.add(*node.args) if node.op is ew.subtract else None

    monkeypatch.setitem(pipeline.AFTER_GRADIENTS, "planted", (wrong,))
    with pytest.raises(AssertionError, match="after planted"):
        for seed in range(10):
            fuzz.check(seed, tmp_path)
