"""Products with PyTorch's sparse tensors."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from gdsl.errors import DataError, DataTypeError, Error
from gdsl.nn.aggregation import neighbours
from gdsl.nn.arguments import checked_choice
from gdsl.torch import reporting, structure

_ACCELERATED = reporting.Outcomes([("", reporting.ACCELERATED)], "")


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


_PRODUCTS = (
    torch.sparse.mm, torch.spmm, torch.mm, torch.matmul,
    torch.Tensor.mm, torch.Tensor.matmul, torch.Tensor.__matmul__,
)  # fmt: skip


class SparseProducts(torch.overrides.TorchFunctionMode):
    """Dynamo captures nothing that touches a sparse tensor, so its products are caught here."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and len(args) > 1 and args[0].layout is not torch.strided:
            return _sparse_product(op, args, kwargs or {})
        return op(*args, **kwargs or {})


@torch._disable_dynamo
def _sparse_product(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    sparse, dense = args[:2]
    is_plain = type(dense) in (torch.Tensor, torch.nn.Parameter) and dense.layout is torch.strided
    # The other spellings give a sparse tensor a gradient where it has no entry, too.
    is_masked = op is torch.sparse.mm or not sparse.requires_grad
    is_allowed = sparse.layout is torch.sparse_csr or len(args) + len(kwargs) == 2
    if is_plain and is_masked and is_allowed and dense.ndim == 2 and set(kwargs) <= {"reduce"}:
        with contextlib.suppress(Error):  # PyTorch has its own for bad input
            if dense.is_floating_point() and not torch._C._is_any_autocast_enabled():
                result = matmul(*args, **kwargs)
                reporting.ran(_ACCELERATED, None)
                return result
    return op(*args, **kwargs)
