"""PyTorch's ATen ops in the IR. `RULES` has a rule for each op that can be imported."""

from gdsl.torch.aten import dense, indexed, layouts, norms, pointwise, reductions  # noqa: F401
from gdsl.torch.aten.values import RULES

__all__ = ["RULES"]
