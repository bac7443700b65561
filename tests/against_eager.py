"""Comparing a compiled model or function with the same in eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map

import gdsl.torch


def outcome(function, args, parameters=()):
    """Its results, and the gradients of a fixed mixture of them."""
    args = tree_map(_own_copy, args)
    leaves = [x for x in [*tree_leaves(args), *parameters] if getattr(x, "requires_grad", False)]
    results = [x for x in tree_leaves(function(*args)) if torch.is_tensor(x)]
    varying = [x for x in results if x.requires_grad]
    seeds = [torch.arange(1, x.numel() + 1).view(x.shape).to(x).sin() for x in varying]
    grads = torch.autograd.grad(varying, leaves, seeds, allow_unused=True) if varying else []
    return results, list(grads), [x for x in tree_leaves(args) if torch.is_tensor(x)]


def _own_copy(x):
    return x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x


def assert_same(ours, theirs, tolerance=1e-8):
    """A gradient may be finite where PyTorch's is NaN."""
    torch.testing.assert_close(
        ours[::2], theirs[::2], rtol=tolerance, atol=tolerance, equal_nan=True
    )
    assert [x.requires_grad for x in ours[0]] == [x.requires_grad for x in theirs[0]]
    assert [x is None for x in ours[1]] == [x is None for x in theirs[1]]
    for a, b in zip(ours[1], theirs[1]):
        if b is not None:
            a = a.where(~b.isnan(), b)
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(model, *calls, compile=gdsl.torch.compile, tolerance=1e-8):
    """Each of `calls` is a list of arguments. A module's buffers are compared too."""
    is_module = isinstance(model, torch.nn.Module)
    eager, compiled = copy.deepcopy(model), compile(model)
    for args in calls:
        found = [
            outcome(f, args, list(owner.parameters()) if is_module else ())
            for f, owner in ((compiled, model), (eager, eager))
        ]
        assert_same(*found, tolerance)
        if is_module:
            buffers = (dict(x.named_buffers()) for x in (model, eager))
            torch.testing.assert_close(*buffers, rtol=tolerance, atol=tolerance)
    return compiled
