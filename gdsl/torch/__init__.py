"""PyTorch and PyG. Decorated functions take tensors whether or not this is imported."""

from gdsl.errors import import_extra
from gdsl.frontend.program import adapters

import_extra("torch", "torch", "`gdsl.torch`")

from gdsl.torch import adapter  # noqa: E402
from gdsl.torch.compiling import compile  # noqa: E402
from gdsl.torch.matrices import matmul  # noqa: E402
from gdsl.torch.modules import wrap  # noqa: E402
from gdsl.torch.patching import patch, patched, unpatch  # noqa: E402
from gdsl.torch.reporting import report  # noqa: E402

adapters.register(adapter)

__all__ = ["compile", "matmul", "patch", "patched", "report", "unpatch", "wrap"]
