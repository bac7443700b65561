"""A few of the random training steps. `random_steps.py` runs thousands."""

import pytest


@pytest.mark.parametrize("seed", range(24))
def test_a_random_step_matches_pytorch(seed, torch):
    from nn import random_steps

    random_steps.check(seed, "cpu" if seed < 2 else "python")
