"""Stands in for `torch_scatter`, which takes ten minutes to build. Its ops are literal loops."""

import functools
import itertools
import operator

import torch

_library = torch.library.Library("torch_scatter", "FRAGMENT")
_ARGUMENTS = "(Tensor src, Tensor index, int dim, Tensor? out, int? dim_size)"


def _spread(index, src, dim):
    shape = [-1 if axis == dim % src.ndim else 1 for axis in range(src.ndim)]
    return (index.view(shape) if index.ndim == 1 else index).expand_as(src)


def _shape(src, index, dim, dim_size):
    shape = list(src.shape)
    shape[dim] = dim_size if dim_size is not None else int(index.max()) + 1 if len(index) else 0
    return shape


def _extreme(beats, bound, src, index, dim, out, dim_size):
    dim, ids, values = dim % src.ndim, _spread(index, src, dim).numpy(), src.detach().numpy()
    worst = getattr((torch.finfo if src.is_floating_point() else torch.iinfo)(src.dtype), bound)
    best = src.new_full(_shape(src, index, dim, dim_size), worst) if out is None else out.clone()
    best = best + src.flatten()[:0].sum()  # it needs a gradient even if nothing wins
    winners = torch.full(best.shape, src.shape[dim])
    for at in itertools.product(*map(range, src.shape)):
        to = (*at[:dim], ids[at], *at[dim + 1 :])
        if beats(values[at], best[to].item()):
            best[to], winners[to] = src[at], at[dim]
    if out is None:
        return best.masked_fill(best == worst, 0), winners
    return out.copy_(best), winners


for _name, *_how in ("scatter_max", operator.gt, "min"), ("scatter_min", operator.lt, "max"):
    _library.define(f"{_name}{_ARGUMENTS} -> (Tensor, Tensor)")
    _library.impl(_name, functools.partial(_extreme, *_how), "CompositeImplicitAutograd")


def scatter_max(src, index, dim=-1, out=None, dim_size=None):
    return torch.ops.torch_scatter.scatter_max(src, index, dim, out, dim_size)


def scatter_min(src, index, dim=-1, out=None, dim_size=None):
    return torch.ops.torch_scatter.scatter_min(src, index, dim, out, dim_size)


def scatter_sum(src, index, dim=-1, out=None, dim_size=None):
    zeros = src.new_zeros(_shape(src, index, dim, dim_size))
    return zeros.scatter_add_(dim, _spread(index, src, dim), src)


def scatter_softmax(src, index, dim=-1, dim_size=None):
    ids = _spread(index, src, dim)
    weights = (src - scatter_max(src, ids, dim, None, dim_size)[0].gather(dim, ids)).exp_()
    return weights / scatter_sum(weights, ids, dim, None, dim_size).gather(dim, ids)


def segment_csr(src, indptr, out=None, reduce="sum"):
    sizes, dim = indptr.flatten().diff(), indptr.ndim - 1
    return _segments(src, torch.repeat_interleave(sizes), dim, len(sizes), reduce)


@torch._disable_dynamo
def _segments(src, index, dim, count, reduce):
    if reduce == "sum":
        return scatter_sum(src, index, dim, None, count)
    return {"max": scatter_max, "min": scatter_min}[reduce](src, index, dim, None, count)[0]
