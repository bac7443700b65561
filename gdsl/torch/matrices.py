"""Products with PyTorch's sparse tensors."""

from __future__ import annotations

from typing import Any

import torch

from gdsl.errors import DataError, DataTypeError
from gdsl.nn.aggregation import neighbours
from gdsl.nn.arguments import checked_choice
from gdsl.torch import structure


@torch._disable_dynamo  # `torch.compile` cannot follow a sparse tensor
def matmul(sparse: torch.Tensor, dense: torch.Tensor, reduce: str = "sum") -> Any:
    """`sparse @ dense` for a CSR, COO or CSC tensor, with each row's terms combined by `reduce`.

    That is "sum", "mean", "max" or "min", and gives zeros for an empty row. Both have gradients.
    """
    checked_choice("reduce", reduce, ("sum", "add", "mean", "max", "min"))
    sparse = structure.checked_matrix(sparse, "sparse", linear=reduce in ("sum", "add"))
    if not isinstance(dense, torch.Tensor):
        raise DataTypeError(f"`dense` must be a tensor, not a {type(dense).__name__}.")
    if dense.shape[:1] != sparse.shape[1:]:
        raise DataError(
            f"`sparse` has {sparse.shape[1]} columns, but `dense` has shape {tuple(dense.shape)}."
        )
    if sparse.device != dense.device:
        raise DataError(f"`sparse` is on {sparse.device}, but `dense` is on {dense.device}.")
    if sparse.is_floating_point() and dense.is_floating_point() and sparse.dtype != dense.dtype:
        raise DataTypeError(f"`sparse` is {sparse.dtype}, but `dense` is {dense.dtype}.")
    return neighbours(structure.of_matrix(sparse), dense, reduce, structure.values_of(sparse))
