"""The timed workloads in PyTorch, eager and under Inductor, with the weights of gdsl's model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from gdsl.bench.edge_networks import inputs, torch_models
from gdsl.bench.edge_networks.torch_models import square


def in_torch_layout(model: Any, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A gdsl model's state or gradients, with the names and shapes of the PyTorch `model`."""
    found = {}
    for name, array in arrays.items():
        name = name.replace(".layers.", ".")
        is_linear = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear)
        found[name] = torch.tensor(array.T if is_linear else array)
    return found


def model_like(ours: Any, name: str, **sizes: int) -> Any:
    model = torch_models.BY_NAME[name](**sizes)
    model.load_state_dict(in_torch_layout(model, ours.state_dict()))
    return model


def arguments(name: str, batch: inputs.Arrays) -> tuple[Any, ...]:
    tensors = [torch.tensor(array) for array in batch]
    if name == "typed_weights":
        return *tensors[:2], np.bincount(batch[2], minlength=inputs.EDGE_TYPES).tolist()
    return tuple(tensors)


def repeated(
    work: str, name: str, model: Any, compiled: bool = False
) -> Callable[[list[Any]], Callable[[], float]]:
    """Given batches, a call that takes the next."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model.train(work != "inference").requires_grad_(work != "inference")

    def loss_of(*args: Any) -> Any:
        return square(model(*args))

    def over(batches: list[inputs.Arrays]) -> Callable[[], float]:
        forward = torch.compile(loss_of, dynamic=len(batches) > 1) if compiled else loss_of
        source = itertools.cycle([arguments(name, batch) for batch in batches])

        def call() -> float:
            args = next(source)
            if work == "layer":
                floats = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
                wanted = [*model.parameters(), *(x.requires_grad_() for x in floats)]
                torch.autograd.grad(loss := forward(*args), wanted)
            elif work == "step":
                optimizer.zero_grad()
                (loss := forward(*args)).backward()
                optimizer.step()
            else:
                with torch.set_grad_enabled(name == "potential"):  # its forces are a gradient
                    loss = forward(*args)
            return loss.item()

        return call

    return over
