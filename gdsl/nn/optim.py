"""Optimisers. Their updates are ordinary array code, compiled with the rest of the step."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.frontend.api import primitives
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.gradients import gradients_of
from gdsl.frontend.api.sparse_gradients import touched_rows
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.arrays.state import UnsupportedAttributeError
from gdsl.frontend.arrays.tracer import described
from gdsl.frontend.interpreter.python_api import at_each_call, takes_traced_values
from gdsl.graph.host_views import as_array
from gdsl.nn.module import Buffer, Parameter, owners

# Names that change a step in PyTorch. One that an optimiser does not have must not pass unnoticed.
_OPTIONS = frozenset(
    """lr learning_rate momentum dampening nesterov betas eps weight_decay amsgrad maximize
    decoupled_weight_decay differentiable""".split()
)


class Optimizer(abc.ABC):
    """`params` are a module's parameters, or dicts of `"params"` and options for that group."""

    _moments: ClassVar[tuple[str, ...]]  # the arrays kept for each parameter
    _option_names: ClassVar[tuple[str, ...]]

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        given = list(params.values() if isinstance(params, Mapping) else params)
        groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
        self.param_groups = [_checked_group(group, defaults) for group in groups]
        self._defaults = defaults
        self._state: dict[Parameter, list[Buffer]] = {}
        parameters = self._parameters()
        if not parameters:
            raise DataError("An optimiser needs at least one parameter.")
        for parameter in parameters:
            _state_of(self, parameter)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if "_parameters" in fields:  # from a release that kept state by position, and no defaults
            self._state = dict(zip(vars(self).pop("_parameters"), fields["_state"]))
            first, groups = self.param_groups[0], self.param_groups
            self._defaults = {
                name: first[name] if all(g[name] == first[name] for g in groups) else None
                for name in self._option_names
            }

    if not TYPE_CHECKING:  # a type checker would take it to allow any attribute

        @takes_traced_values
        def __setattr__(self, name: str, value: Any) -> None:
            # A subclass may have a use of its own for these.
            is_ours = type(self).__module__ == __name__
            if is_ours and name != "lr" and (name in _OPTIONS or name in ("state", "defaults")):
                raise UnsupportedAttributeError(
                    f"Setting an optimiser's `{name}` would have no effect. Its options are in "
                    "each of its `param_groups`, and `load_state_dict` sets its moments."
                )
            super().__setattr__(name, value)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets every group's, and compiles nothing."""
        _complete_groups(self)
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        _check_option("lr", value)
        _complete_groups(self)
        if len(self.param_groups) > 1:
            _warn_if_rates_differ(self)
        for group in self.param_groups:
            group["lr"] = value

    def _parameters(self) -> list[Parameter]:
        """Those that the groups list now."""
        _complete_groups(self)
        parameters = [p for group in self.param_groups for p in group["params"]]
        _require_distinct(parameters)
        return parameters

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of each parameter's step count and moments, and of each group's options."""
        arrays = {name: buffer.value.copy() for name, buffer in self._buffers().items()}
        options = self._options().items()
        return arrays | {name: np.array(group[key], np.float64) for name, (group, key) in options}

    def load_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Nothing is changed unless every name and shape fits."""
        own, new = self.state_dict(), {name: as_array(x, name) for name, x in arrays.items()}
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
            for position, parameter in enumerate(self._parameters())
            for name, buffer in zip(("step", *self._moments), _state_of(self, parameter))
        }

    def _options(self) -> dict[str, tuple[dict[str, Any], str]]:
        return {
            f"group.{position}.{key}": (group, key)
            for position, group in enumerate(self.param_groups)
            for key in group
            if key != "params" and np.asarray(group[key]).dtype.kind in "fiub"  # not a label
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
        self._apply(gradients_of(loss, self._parameters()), loss)

    @jit
    def update(self, grads: Mapping[str, Any]) -> None:
        """Take one step, given a module's gradients by parameter name, as from `gdsl.grad`."""
        if not isinstance(grads, dict):
            raise DataTypeError("`grads` must be a dict by parameter name, as `gdsl.grad` gives.")
        names = _names_among(tuple(grads), *self._parameters())
        self._apply([None if name is None else grads[name] for name in names])

    def _apply(self, grads: list[Any], loss: Any = None) -> None:
        listed = [(p, group) for group in self.param_groups for p in group["params"]]
        for (parameter, group), grad in zip(listed, grads):
            if grad is not None and parameter.requires_grad:
                if grad.shape != parameter.shape:
                    raise DataError(f"A gradient has shape {grad.shape}, not {parameter.shape}.")
                state = _state_of(self, parameter)
                state[0].value = state[0] + 1
                parameter.value = self._updated(parameter, grad, loss, group, state)

    def _updated(self, parameter: Any, grad: Any, loss: Any, options: Any, state: Any) -> Any:
        """`loss` is None where only its gradient was given."""
        return self._stepped(parameter.value, grad, options, *state)

    @abc.abstractmethod
    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        """The parameter's new value. `state` is the number of this step, and the moments."""


@at_each_call
def _state_of(optimizer: Optimizer, parameter: Parameter) -> list[Buffer]:
    """Its step count and moments. They are kept while it is frozen, or in no group."""
    try:
        return optimizer._state[parameter]
    except KeyError:
        moments = (Buffer(np.zeros_like(parameter._stored)) for _ in optimizer._moments)
        return optimizer._state.setdefault(parameter, [Buffer(np.zeros((), np.int64)), *moments])


@at_each_call
def _complete_groups(optimizer: Optimizer) -> None:
    """Bring the groups that the user has added or edited into the form that the others have."""
    defaults = optimizer._defaults
    for group in optimizer.param_groups:
        if not isinstance(group, dict) or "params" not in group:
            raise DataError("Each of `param_groups` must be a dict with 'params'.")
        if type(group["params"]) is not list:
            group["params"] = _as_list(group["params"])
        if len(group) == len(defaults) + 1 and group.keys() >= defaults.keys():
            continue
        for name in _OPTIONS.intersection(group).difference(defaults):
            if group[name]:
                raise DataError(
                    f"`{type(optimizer).__name__}` has no option {name!r}. Take it out of "
                    f"`param_groups`; the options are {list(defaults)}."
                )
        group |= {name: _option(name, group, defaults) for name in defaults if name not in group}


@at_each_call
def _warn_if_rates_differ(optimizer: Optimizer) -> None:
    rates = [group["lr"] for group in optimizer.param_groups]
    # A buffer's value cannot be read while a step is traced.
    first, *rest = (rate._array if isinstance(rate, Buffer) else rate for rate in rates)
    if any(rate != first for rate in rest):
        warnings.warn(
            "The groups have different learning rates, and setting `.lr` gives them all one. To "
            "keep their ratios, change `group['lr']` for each group in `param_groups`.",
            stacklevel=3,
        )


@takes_traced_values
def _require_distinct(parameters: list[Any]) -> None:
    for parameter in parameters:
        if not isinstance(parameter, Parameter):
            kind = described(parameter) if active_trace.get() else f"a {type(parameter).__name__}"
            raise DataTypeError(f"An optimiser takes `nn.Parameter`s, not {kind}.")
    if len(set(parameters)) < len(parameters):
        raise DataError("An optimiser takes each parameter only once, in one group.")


@at_each_call
def _names_among(names: tuple[str, ...], *parameters: Parameter) -> list[str | None]:
    """The name under which each parameter's gradient is given, if it is.

    Gradients carry only names. Each parameter knows the modules that have listed it, so the names
    are matched against those modules' own.
    """
    if not any(parameter._requires_grad for parameter in parameters):
        return [None] * len(parameters)
    matches = set()
    for module in {id(m): m for p in parameters for m in owners(p)}.values():
        named = module.named_parameters()
        if named.keys() >= set(names):
            name_of = {named[name]: name for name in names}
            matches.add(tuple(name_of.get(parameter) for parameter in parameters))
    matches.discard((None,) * len(parameters))
    if len(matches) != 1:
        raise DataError(
            f"The gradients {list(names)} fit {'several' if matches else 'none'} of this "
            "optimiser's modules. Put them in one module, and take the gradient of that."
        )
    return list(matches.pop())


def _checked_group(group: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if "params" not in group or group.keys() - {"params", *defaults}:
        raise DataError(f"A group takes 'params' and any of {list(defaults)}, not {list(group)}.")
    options = {name: _option(name, group, defaults) for name in defaults}
    return options | {"params": _as_list(group["params"])}


def _as_list(params: Any) -> list[Any]:
    if isinstance(params, Mapping):
        return list(params.values())
    is_one = isinstance(params, Parameter) or not isinstance(params, Iterable)
    return [params] if is_one else list(params)


def _option(name: str, group: Mapping[str, Any], defaults: dict[str, Any]) -> Any:
    if (value := group.get(name, defaults[name])) is None:
        raise DataError(f"This optimiser has no default for {name!r}. Give it in each group.")
    _check_option(name, value)
    return value


def _check_option(name: str, value: Any) -> None:
    if name == "betas" and not (len(value) == 2 and all(0 <= beta < 1 for beta in value)):
        raise DataError(f"`betas` is {value}, but must be two numbers from 0 up to 1.")
    if name != "betas" and not value >= 0:
        raise DataError(f"`{name}` is {value}, but it cannot be negative.")


class SGD(Optimizer):
    _moments = ("velocity",)
    _option_names = ("lr", "momentum", "weight_decay", "nesterov")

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

    def _updated(self, parameter: Any, grad: Any, loss: Any, options: Any, state: Any) -> Any:
        sparse = touched_rows(loss, parameter, grad)
        if sparse is None or options["momentum"] or options["weight_decay"]:
            return self._stepped(parameter.value, grad, options, *state)
        return np.where(sparse[0], parameter - options["lr"] * sparse[1], parameter.value)

    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        velocity, momentum = state[1], options["momentum"]
        grad = grad + options["weight_decay"] * value
        if momentum:
            velocity.value = momentum * velocity + grad
            grad = grad + momentum * velocity if options["nesterov"] else velocity.value
        return value - options["lr"] * grad


def _bias_correction(beta: Any, step: Any) -> Any:
    """1 - beta**step, without the cancellation that float32 would suffer."""
    return -np.expm1(step * np.log(beta + 1e-300))


class Adam(Optimizer):
    """Weight decay is added to the gradient."""

    _moments = ("mean", "square")
    _option_names = ("lr", "betas", "eps", "weight_decay")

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
        first, second = _bias_correction(beta1, step), _bias_correction(beta2, step)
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


class SparseAdam(Optimizer):
    """Adam for sparse embeddings. Only the rows that a step looks up change, with their moments."""

    _moments = ("mean", "square")
    _option_names = ("lr", "betas", "eps")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps)

    def _updated(self, parameter: Any, grad: Any, loss: Any, options: Any, state: Any) -> Any:
        if loss is None:  # a gradient alone shows a row that was used only by not being zero
            sparse = (grad != 0).any(tuple(range(1, grad.ndim)), keepdims=True), grad
        elif (sparse := touched_rows(loss, parameter, grad)) is None:
            raise DataError(
                f"`SparseAdam` takes only tables that are looked up by an `nn.Embedding` with "
                f"`sparse=True`, but its parameter of shape {parameter.shape} has a dense "
                "gradient. Give that one to an `nn.Adam`."
            )
        return self._stepped(parameter.value, sparse, options, *state)

    def _stepped(self, value: Any, grad: Any, options: dict[str, Any], *state: Any) -> Any:
        (touched, grad), (step, mean, square), (beta1, beta2) = grad, state, options["betas"]
        new_mean = mean + (1 - beta1) * (grad - mean)
        new_square = square + (1 - beta2) * (grad * grad - square)
        mean.value = np.where(touched, new_mean, mean.value)
        square.value = np.where(touched, new_square, square.value)
        # As in PyTorch, `eps` is added before the correction, unlike Adam's.
        first, second = _bias_correction(beta1, step), _bias_correction(beta2, step)
        rate = options["lr"] * np.sqrt(second) / first
        change = rate * new_mean / (np.sqrt(new_square) + options["eps"])
        return np.where(touched, value - change, value)


def clip_by_norm(grads: Mapping[str, Any], max_norm: float) -> dict[str, Any]:
    """Scale gradients together, so that their joint length is at most `max_norm`."""
    if not max_norm >= 0:
        raise DataError(f"`max_norm` is {max_norm}, but it cannot be negative.")
    norm = np.sqrt(sum((grad * grad).sum() for grad in grads.values()))
    scale = np.minimum(1, max_norm / (norm + 1e-6))
    return {name: grad * scale for name, grad in grads.items()}
