"""Optimisers. Their updates are ordinary array code, compiled with the rest of the step."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.frontend import primitives
from gdsl.frontend.functions import jit
from gdsl.frontend.gradients import gradients_of
from gdsl.frontend.python_api import at_each_call
from gdsl.nn.module import Buffer, Parameter, owners


class Optimizer(abc.ABC):
    """`params` are a module's parameters, or dicts of `"params"` and options for that group."""

    _moments: ClassVar[tuple[str, ...]]  # the arrays kept for each parameter

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        given = list(params.values() if isinstance(params, Mapping) else params)
        groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
        self.param_groups = [_checked_group(group, defaults) for group in groups]
        self._parameters = [p for group in self.param_groups for p in group["params"]]
        if not self._parameters or len(set(self._parameters)) < len(self._parameters):
            raise DataError(
                "An optimiser needs at least one parameter, and each of them only once."
            )
        self._state = [
            [
                Buffer(np.zeros((), np.int64)),
                *(Buffer(np.zeros_like(p.value)) for _ in self._moments),
            ]
            for p in self._parameters
        ]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's, and compiles nothing."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        _check_option("lr", value)
        for group in self.param_groups:
            group["lr"] = value

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of each parameter's step count and moments, and of each group's options."""
        arrays = {name: buffer.value.copy() for name, buffer in self._buffers().items()}
        options = self._options().items()
        return arrays | {name: np.array(group[key], np.float64) for name, (group, key) in options}

    def load_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Nothing is changed unless every name and shape fits."""
        own, new = self.state_dict(), {name: np.asarray(array) for name, array in arrays.items()}
        faults = [f"`{name}` is missing" for name in own if name not in new]
        for name, array in new.items():
            if name not in own:
                faults.append(f"`{name}` is not in the optimiser")
            elif array.shape != own[name].shape or array.dtype.kind not in "fiub":
                faults.append(f"`{name}` is {array.dtype} {array.shape}, not {own[name].shape}")
        if faults:
            raise DataError(f"The state does not fit `{type(self).__name__}`: {'; '.join(faults)}.")
        for name, (_, key) in self._options().items():
            _check_option(key, new[name].tolist())
        for name, (group, key) in self._options().items():
            # An option that is equal keeps its type, which is part of what selects a trace.
            if not np.array_equal(value := new[name].tolist(), group[key]):
                group[key] = {"betas": tuple, "nesterov": bool}.get(key, float)(value)
        for name, buffer in self._buffers().items():
            buffer.value = new[name]

    def _buffers(self) -> dict[str, Buffer]:
        return {
            f"state.{position}.{name}": buffer
            for position, state in enumerate(self._state)
            for name, buffer in zip(("step", *self._moments), state)
        }

    def _options(self) -> dict[str, tuple[dict[str, Any], str]]:
        return {
            f"group.{position}.{key}": (group, key)
            for position, group in enumerate(self.param_groups)
            for key in group
            if key != "params"
        }

    def minimize(self, loss: Any) -> None:
        """Take one step down the gradient of `loss`. Only inside `gdsl.jit`."""
        if not primitives.is_compiling():
            raise CompileError(
                "`minimize` works only inside a function that is decorated with `@gdsl.jit`.",
                "Elsewhere, write `loss, grads = gdsl.value_and_grad(loss_fn)(model, ...)` and "
                "then `optimizer.update(grads)`.",
            )
        self._minimize(loss)

    @jit
    def _minimize(self, loss: Any) -> None:
        grads = gradients_of(loss, self._parameters)
        if all(grad is None for grad in grads):
            raise CompileError(
                "The loss does not depend on any of this optimiser's parameters.",
                "Make the optimiser from the parameters of the model that gives the loss.",
            )
        self._apply(grads)

    @jit
    def update(self, grads: Mapping[str, Any]) -> None:
        """Take one step, given a module's gradients by parameter name, as from `gdsl.grad`."""
        if not isinstance(grads, dict):
            raise DataTypeError("`grads` must be a dict by parameter name, as `gdsl.grad` gives.")
        names = _names_among(self, tuple(grads))
        self._apply([None if name is None else grads[name] for name in names])

    def _apply(self, grads: list[Any]) -> None:
        groups = [group for group in self.param_groups for _ in group["params"]]
        for parameter, grad, group, state in zip(self._parameters, grads, groups, self._state):
            if grad is not None:
                if grad.shape != parameter.shape:
                    raise DataError(f"A gradient has shape {grad.shape}, not {parameter.shape}.")
                state[0].value = state[0] + 1
                parameter.value = self._stepped(parameter.value, grad, group, *state)

    @abc.abstractmethod
    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        """The parameter's new value. `state` is the number of this step, and the moments."""


@at_each_call
def _names_among(optimizer: Optimizer, names: tuple[str, ...]) -> list[str | None]:
    """The name under which each parameter's gradient is given, if it is.

    Gradients carry only names. Each parameter knows the modules that have listed it, so the names
    are matched against those modules' own.
    """
    matches = set()
    for module in {id(m): m for p in optimizer._parameters for m in owners(p)}.values():
        named = module.named_parameters()
        if named.keys() >= set(names):
            name_of = {named[name]: name for name in names}
            matches.add(tuple(name_of.get(parameter) for parameter in optimizer._parameters))
    matches.discard((None,) * len(optimizer._parameters))
    if len(matches) != 1:
        raise DataError(
            f"The gradients {list(names)} fit {'several' if matches else 'none'} of this "
            "optimiser's modules. Put them in one module, and take the gradient of that."
        )
    return list(matches.pop())


def _checked_group(group: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if "params" not in group or group.keys() - {"params", *defaults}:
        raise DataError(f"A group takes 'params' and any of {list(defaults)}, not {list(group)}.")
    params = [group["params"]] if isinstance(group["params"], Parameter) else list(group["params"])
    for parameter in params:
        if not isinstance(parameter, Parameter):
            raise DataTypeError(
                f"An optimiser takes `nn.Parameter`s, not a {type(parameter).__name__}."
            )
    options = {**defaults, **group}
    for name in defaults:
        _check_option(name, options[name])
    return options | {"params": params}


def _check_option(name: str, value: Any) -> None:
    if name == "betas" and not (len(value) == 2 and all(0 <= beta < 1 for beta in value)):
        raise DataError(f"`betas` is {value}, but must be two numbers from 0 up to 1.")
    if name != "betas" and not value >= 0:
        raise DataError(f"`{name}` is {value}, but it cannot be negative.")


class SGD(Optimizer):
    _moments = ("velocity",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )

    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        velocity, momentum = state[1], options["momentum"]
        grad = grad + options["weight_decay"] * value
        if momentum:
            velocity.value = momentum * velocity + grad
            grad = grad + momentum * velocity if options["nesterov"] else velocity.value
        return value - options["lr"] * grad


class Adam(Optimizer):
    """Weight decay is added to the gradient."""

    _moments = ("mean", "square")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _decayed(self, value: Any, grad: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return value, grad + options["weight_decay"] * value

    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        (step, mean, square), (beta1, beta2) = state, options["betas"]
        value, grad = self._decayed(value, grad, options)
        mean.value = beta1 * mean + (1 - beta1) * grad
        square.value = beta2 * square + (1 - beta2) * grad * grad
        # 1 - beta**step, without the cancellation that float32 would suffer.
        first, second = (-np.expm1(step * np.log(beta + 1e-300)) for beta in (beta1, beta2))
        deviation = np.sqrt(square * (1 / second)) + options["eps"]
        return value - options["lr"] / first * mean / deviation


class AdamW(Adam):
    """Weight decay shrinks the parameter directly."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decayed(self, value: Any, grad: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return value * (1 - options["lr"] * options["weight_decay"]), grad


def clip_by_norm(grads: Mapping[str, Any], max_norm: float) -> dict[str, Any]:
    """Scale gradients together, so that their joint length is at most `max_norm`."""
    if not max_norm >= 0:
        raise DataError(f"`max_norm` is {max_norm}, but it cannot be negative.")
    norm = np.sqrt(sum((grad * grad).sum() for grad in grads.values()))
    scale = np.minimum(1, max_norm / (norm + 1e-6))
    return {name: grad * scale for name, grad in grads.items()}
