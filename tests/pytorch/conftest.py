import pytest


@pytest.fixture
def capture():
    """A clean slate: no captured graph, no line in the report, and a fault of ours is an error."""
    import logging
    import warnings

    import torch

    from gdsl.torch import reporting

    # pytest listens to a logger that does not propagate, and then Dynamo writes out every step.
    logging.getLogger("torch.__trace").propagate = True
    torch.compiler.reset()
    torch.manual_seed(0)
    reporting.log.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A graph is left to PyTorch")
        yield
