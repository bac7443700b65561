import os
from pathlib import Path

import numpy as np
import pytest

# Kernels are cached between runs, but never in the user's own cache.
os.environ.setdefault("GDSL_CACHE", str(Path(__file__).parent.parent / ".kernel_cache"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
