"""Versions of PyTorch's common modules and functions that work inside a decorated function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as theirs

from gdsl.errors import CompileError
from gdsl.nn import functional as ours


def _refuse_in_place(inplace: bool) -> None:
    if inplace:
        raise CompileError("An activation cannot work in place here.", "Leave out `inplace=True`.")


def _relu(input: Any, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return ours.relu(input)


def _leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return ours.leaky_relu(input, negative_slope)


def _elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return ours.elu(input, alpha)


def _selu(input: Any, inplace: bool = False) -> Any:
    return 1.0507009873554805 * _elu(input, 1.6732632423543772, inplace)


def _silu(input: Any, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return ours.silu(input)


def _gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return ours.gelu(input)
    return 0.5 * input * (1 + np.tanh(0.7978845608028654 * (input + 0.044715 * input**3)))


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(input * beta > threshold, input, ours.softplus(input * beta) / beta)


def _mish(input: Any, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return input * np.tanh(ours.softplus(input))


def _softmax(input: Any, dim: int) -> Any:
    return ours.softmax(input, dim)


def _log_softmax(input: Any, dim: int) -> Any:
    return ours.log_softmax(input, dim)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    _refuse_in_place(inplace)
    return ours.dropout(input, p, training)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return input @ weight.T if bias is None else input @ weight.T + bias


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdims=True)
    out = centred * (1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + eps))
    out = out if weight is None else out * weight
    return out if bias is None else out + bias


def _cat(tensors: Any, dim: int = 0) -> Any:
    return np.concatenate(tensors, dim)


def _stack(tensors: Any, dim: int = 0) -> Any:
    return np.stack(tensors, dim)


def _prelu(module: Any, x: Any) -> Any:
    if module.num_parameters > 1 and x.ndim > 2:
        raise CompileError(
            "`PReLU` with several slopes takes a row or a matrix here.", "Flatten it."
        )
    return np.where(x > 0, x, x * (module.weight if x.ndim else module.weight[0]))


def _in_sequence(module: Any, x: Any) -> Any:
    """There a change in place shows nowhere else, unless the sequence begins with it."""
    steps = list(module._modules.values())
    for place, step in enumerate(steps):
        x = _called(step, (x,), {}, place > 0 and type(steps[0]) is torch.nn.Linear)
    return x


_ON_ELEMENTS = "exp expm1 log log1p sqrt sin cos abs square tanh".split()
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): getattr(np, name) for name in _ON_ELEMENTS},
    torch.sigmoid: ours.sigmoid,
    torch.relu: _relu,
    torch.softmax: _softmax,
    torch.log_softmax: _log_softmax,
    torch.cat: _cat,
    torch.concat: _cat,
    torch.stack: _stack,
    theirs.sigmoid: ours.sigmoid,
    theirs.tanh: ours.tanh,
    theirs.relu: _relu,
    theirs.leaky_relu: _leaky_relu,
    theirs.elu: _elu,
    theirs.selu: _selu,
    theirs.silu: _silu,
    theirs.gelu: _gelu,
    theirs.mish: _mish,
    theirs.softplus: _softplus,
    theirs.softmax: _softmax,
    theirs.log_softmax: _log_softmax,
    theirs.dropout: _dropout,
    theirs.linear: _linear,
    theirs.layer_norm: _layer_norm,
}


def _forward(module: Any, kind: str, x: Any) -> Any:
    if kind == "Linear":
        return _linear(x, module.weight, module.bias)
    if kind == "LayerNorm":
        return _layer_norm(x, module.normalized_shape, module.weight, module.bias, module.eps)
    if kind == "Sequential":
        return _in_sequence(module, x)
    if kind == "Dropout":
        return _dropout(x, module.p, module.training)
    if kind == "LeakyReLU":
        return _leaky_relu(x, module.negative_slope)
    if kind == "ELU":
        return _elu(x, module.alpha)
    if kind == "GELU":
        return _gelu(x, module.approximate)
    if kind == "Softplus":
        return _softplus(x, module.beta, module.threshold)
    if kind == "PReLU":
        return _prelu(module, x)
    if kind in ("Softmax", "LogSoftmax"):
        return (_softmax if kind == "Softmax" else _log_softmax)(x, module.dim)
    plain: dict[str, Any] = {
        "ReLU": _relu,
        "SELU": _selu,
        "SiLU": _silu,
        "Mish": _mish,
        "Tanh": ours.tanh,
        "Sigmoid": ours.sigmoid,
    }
    return x if kind == "Identity" else plain[kind](x)


_MODULES = (
    "Linear LayerNorm Sequential Dropout LeakyReLU ELU GELU Softplus PReLU Softmax LogSoftmax ReLU "
    "SELU SiLU Mish Tanh Sigmoid Identity"
)


def _called(module: Any, args: Any, keywords: Any, is_private: bool = False) -> Any:
    name, home = type(module).__name__, type(module).__module__
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    if any([len(found) for found in hooks]):
        raise CompileError(
            f"This `{name}` has a hook or no size yet, and a hook cannot run for each row.",
            "Call it outside the decorated function.",
        )
    if not home.startswith(("torch.nn.", "torch_geometric.")):
        return module.forward(*args, **keywords)
    is_known = home.startswith("torch.nn.modules.") or home == "torch_geometric.nn.dense.linear"
    if not is_known or name not in _MODULES.split():
        raise CompileError(
            f"`{name}` cannot be called inside a decorated function.",
            "Call it outside, or compile the whole model with `gdsl.torch.compile`.",
        )
    _refuse_in_place(not is_private and getattr(module, "inplace", False))
    return _forward(module, name, *args, *keywords.values())


def _call(module: Any, *args: Any, **keywords: Any) -> Any:
    return _called(module, args, keywords)


def spelling_of(function: Any) -> tuple[Any, ...]:
    """A function in the language and its first arguments, or nothing."""
    if isinstance(function, torch.nn.Module):
        return _call, function
    return next(((ours,) for known, ours in _FUNCTIONS.items() if known is function), ())
