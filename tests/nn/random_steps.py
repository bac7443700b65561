"""Random whole training steps, compared with eager PyTorch in float64.

python tests/nn/random_steps.py --programs 2000 --kernels 200

A step has several turns, each with its own network, loss and optimiser, on shared weights. Between
steps, weights are frozen, thawed, assigned, and moved among the optimisers' groups.
"""

import argparse
import gc
import random
import sys
import traceback
from typing import NamedTuple

import numpy as np
import torch

import gdsl
from gdsl import nn

VERTICES, WIDTH, MATRICES, VECTORS, BUFFERS, STEPS = 7, 3, 3, 3, 2, 3
WEIGHTS = MATRICES + VECTORS


class Turn(NamedTuple):
    layers: tuple  # of (kind, number)
    optimizer: int
    clip: float | None  # with it, the turn goes through `gdsl.grad` and `update`
    joined: bool  # whether gradients go on into the turn before


class Program(NamedTuple):
    optimizers: list  # of (name, options, groups); a group is (weights, options)
    turns: tuple
    edits: list  # for each step, a list of (kind, weight, optimizer)
    wrapped: bool  # run through `gdsl.torch.wrap`, with PyTorch's optimisers


def generate(seed):
    pick = random.Random(seed)
    optimizers = [_optimizer(pick) for _ in range(pick.randint(1, 3))]
    wrapped, turns = pick.random() < 0.25, []
    for _ in range(pick.randint(1, 4)):
        which = pick.randrange(len(optimizers))
        layers = [_layer(pick) for _ in range(pick.randint(1, 6))]
        # A weight that the optimiser never loses, so that the loss depends on one of its own.
        layers.append(("use", optimizers[which][2][0][0][0]))
        if pick.random() < 0.2:
            layers.insert(0, ("copy", pick.randrange(MATRICES, WEIGHTS)))
        clip = pick.choice([None, None, None, 0.05, 100.0])
        joined = bool(turns) and not wrapped and clip is None and turns[-1].clip is None
        turns.append(Turn(tuple(layers), which, clip, joined))
    kinds = ["freeze", "freeze", "thaw", "assign", "rate", "remove", "add", "reverse"]
    edits = [
        [
            (pick.choice(kinds), pick.randrange(WEIGHTS), pick.randrange(len(optimizers)))
            for _ in range(pick.choice([0, 0, 1, 2]))
        ]
        for _ in range(STEPS)
    ]
    return Program(optimizers, tuple(_unjoined(turns, optimizers, edits)), edits, wrapped)


def _optimizer(pick):
    name, weights = pick.choice(["SGD", "Adam", "AdamW"]), pick.sample(range(WEIGHTS), WEIGHTS)
    options = {"lr": pick.uniform(0.02, 0.2), "weight_decay": pick.choice([0.0, 0.1])}
    if name == "SGD":
        options["momentum"] = pick.choice([0.0, 0.9])
        options["nesterov"] = bool(options["momentum"]) and pick.random() < 0.5
    else:
        options["eps"] = 1e-3  # or a gradient that is zero but for rounding would make a step
    cut = pick.randint(1, 3)
    groups = [(weights[:cut], {}), (weights[cut : cut + 2], {"lr": 0.03, "weight_decay": 0.3})]
    return name, options, groups[: pick.randint(1, 2)]


def _layer(pick):
    counts = {"use": WEIGHTS, "detached": WEIGHTS, "frozen": WEIGHTS, "neighbours": 4}
    counts |= {"remember": BUFFERS, "recall": BUFFERS, "norm": 1, "stop": 2, "carry": 1}
    kind = pick.choice([*counts, "use", "use", "neighbours", "recall"])
    return kind, pick.randrange(counts[kind])


def _unjoined(turns, optimizers, edits):
    """PyTorch has no meaning for a gradient through a weight that has changed since its use."""

    def owned(which):
        added = {w for step in edits for kind, w, to in step if (kind, to) == ("add", which)}
        return added.union(*(weights for weights, _ in optimizers[which][2]))

    used, changed = set(), set()
    for turn in turns:
        changed |= {weight for kind, weight in turn.layers if kind == "copy"}
        if not turn.joined or used & changed & owned(turn.optimizer):
            turn, used, changed = turn._replace(joined=False), set(), set()
        used |= {weight for kind, weight in turn.layers if kind == "use"}
        changed |= owned(turn.optimizer)
        yield turn


def _top_two(p, q):
    return np.maximum(p[0], q[0]), np.maximum(np.minimum(p[0], q[0]), np.maximum(p[1], q[1]))


@gdsl.vertex
def neighbours(v, h, kind):
    near = [h[e.src] for e in v.in_edges]
    if kind == 3:
        floor = np.full(WIDTH, -np.inf)
        first, second = gdsl.reduce(_top_two, [(x, floor) for x in near], (-np.inf, -np.inf))
        return first + second if v.in_degree > 1 else h[v]
    return (gdsl.sum, gdsl.mean, gdsl.max)[kind](near)


class Ours(nn.Module):
    def __init__(self, arrays):
        self.weights = list(map(nn.Parameter, arrays))
        self.tied = self.weights[::-1]
        self.memories = [nn.Buffer(np.zeros(WIDTH)) for _ in range(BUFFERS)]
        self.norm = nn.BatchNorm(WIDTH, eps=0.1, affine=False).astype(np.float64)

    def forward(self, layers, graph, h, carried):
        for place, (kind, i) in enumerate(layers):
            if kind in ("use", "detached", "frozen"):
                weight = self.weights[i] if place % 2 else self.tied[WEIGHTS - 1 - i]
                wanted = weight.requires_grad
                if kind == "frozen" and wanted:
                    weight.requires_grad = False
                w = weight.detach() if kind == "detached" else weight
                h = np.tanh(h @ w if i < MATRICES else h * w + w)
                if kind == "frozen" and wanted:
                    weight.requires_grad = True
            elif kind == "copy":
                self.weights[i].data = 0.5 * self.weights[i] + self.weights[0].mean(0)
            elif kind == "neighbours":
                h = h + 0.5 * neighbours(graph, h, i)
            elif kind == "remember":
                self.memories[i].value = 0.5 * self.memories[i] + h.mean(0)
            elif kind == "recall":
                h = h + np.sin(h * self.memories[i])
            elif kind == "norm":
                h = self.norm(h)
            elif kind == "stop":
                h = h + h * np.cos(h.detach() if i else gdsl.stop_gradient(h))
            else:
                h = h + carried
        return np.square(h - 0.3).mean(), h


@gdsl.jit
def our_step(model, optimizers, turns, graph, x):
    losses, carried = [], x
    for layers, which, clip, joined in turns:
        carried = carried if joined else gdsl.stop_gradient(carried)
        if clip is None:
            loss, carried = model(layers, graph, x, carried)
            optimizers[which].minimize(loss)
        else:
            with_grads = gdsl.value_and_grad(Ours.forward, has_aux=True)
            (loss, carried), grads = with_grads(model, layers, graph, x, carried)
            optimizers[which].update(nn.clip_by_norm(grads, clip))
        losses.append(loss)
    return losses


class Theirs:
    def __init__(self, arrays):
        self.weights = [torch.tensor(array, requires_grad=True) for array in arrays]
        self.memories = [torch.zeros(WIDTH, dtype=torch.float64) for _ in range(BUFFERS)]
        self.norm = torch.nn.BatchNorm1d(WIDTH, eps=0.1, affine=False).double()

    def __call__(self, layers, graph, h, carried):
        for kind, i in layers:
            if kind in ("use", "detached", "frozen"):
                w = (self.weights[i] if kind == "use" else self.weights[i].detach()).clone()
                h = torch.tanh(h @ w if i < MATRICES else h * w + w)
            elif kind == "copy":
                with torch.no_grad():
                    self.weights[i].mul_(0.5).add_(self.weights[0].mean(0))
            elif kind == "neighbours":
                rows = [self._near(h, v, graph.src[graph.dst == v], i) for v in range(VERTICES)]
                h = h + 0.5 * torch.stack(rows)
            elif kind == "remember":
                self.memories[i] = 0.5 * self.memories[i] + h.detach().mean(0)
            elif kind == "recall":
                h = h + torch.sin(h * self.memories[i])
            elif kind == "norm":
                stats = [x.clone() for x in (self.norm.running_mean, self.norm.running_var)]
                self.norm.running_mean, self.norm.running_var = stats  # autograd kept the old
                h = self.norm(h)
            elif kind == "stop":
                h = h + h * torch.cos(h.detach())
            else:
                h = h + carried
        return (h - 0.3).square().mean(), h

    @staticmethod
    def _near(h, v, sources, kind):
        near = h[sources.tolist()]
        if kind == 3:
            return near.topk(2, dim=0).values.sum(0) if len(near) > 1 else h[v]
        return (near.sum, near.mean, near.amax)[kind if len(near) else 0](0)

    def state_dict(self):
        state = {f"weights.{i}": x for i, x in enumerate(self.weights)}
        state |= {f"memories.{i}": x for i, x in enumerate(self.memories)}
        return state | {f"norm.{name}": x for name, x in self.norm.state_dict().items()}


def torch_step(model, weights, optimizers, turns, graph, x):
    losses, carried = [], x
    for layers, which, clip, joined in turns:
        for weight in weights:
            weight.grad = None
        loss, carried = model(layers, graph, x, carried if joined else carried.detach())
        if loss.requires_grad:
            loss.backward(retain_graph=True)
        if clip is not None and any(weight.grad is not None for weight in weights):
            torch.nn.utils.clip_grad_norm_(weights, clip)
        for weight in weights if clip is not None else ():
            if weight.requires_grad and weight.grad is None:  # `gdsl.grad` gives zeros
                weight.grad = torch.zeros_like(weight)
        optimizers[which].step()
        losses.append(loss.item())
    return losses


def _optimizers(program, library, weights):
    return [
        getattr(library, name)(
            [{"params": [weights[i] for i in listed], **own} for listed, own in groups], **options
        )
        for name, options, groups in program.optimizers
    ]


def _edit(program, edit, weights, optimizers):
    kind, i, which = edit
    weight, groups = weights[i], optimizers[which].param_groups
    if kind in ("freeze", "thaw"):
        weight.requires_grad = kind == "thaw"
    elif kind == "assign":
        weight.data *= -0.5
    elif kind == "rate":
        groups[-1]["lr"] *= 0.5
    elif kind == "reverse":
        groups.reverse()
        groups[0]["params"].reverse()
    elif kind == "remove" and i != program.optimizers[which][2][0][0][0]:
        for group in groups:
            group["params"][:] = [x for x in group["params"] if x is not weight]
    elif kind == "add" and all(x is not weight for group in groups for x in group["params"]):
        add = getattr(optimizers[which], "add_param_group", groups.append)  # only PyTorch has it
        add({"params": [weight], "lr": 0.07})


def check(seed, device="python"):
    """Raises at the first disagreement. On "python", NumPy evaluates the step's IR."""
    program, rng = generate(seed), np.random.default_rng(seed)
    shapes = [(WIDTH, WIDTH)] * MATRICES + [(WIDTH,)] * VECTORS
    arrays = [0.7 * rng.normal(size=shape) for shape in shapes]
    ours, theirs = Ours(arrays), Theirs(arrays)
    wrapped = gdsl.torch.wrap(ours) if program.wrapped else None
    weights = list(wrapped.parameters()) if wrapped else ours.weights
    mine = _optimizers(program, torch.optim if wrapped else nn, weights)
    reference = _optimizers(program, torch.optim, theirs.weights)
    for number, edits in enumerate(program.edits):
        for edit in edits:
            _edit(program, edit, weights, mine)
            _edit(program, edit, theirs.weights, reference)
        graph = gdsl.Graph(*rng.integers(0, VERTICES, (2, rng.integers(0, 25))), VERTICES)
        x, turns = rng.normal(size=(VERTICES, WIDTH)), program.turns
        expected = torch_step(theirs, theirs.weights, reference, turns, graph, torch.tensor(x))
        with gdsl.device(device):
            if wrapped:
                losses = torch_step(wrapped, weights, mine, turns, graph, torch.tensor(x))
            else:
                losses = our_step(ours, mine, turns, graph, x)
        found = ours.state_dict() | {"losses": losses}
        state = {name: x.detach() for name, x in theirs.state_dict().items()}
        for name, value in (state | {"losses": expected}).items():
            np.testing.assert_allclose(
                found[name], value, 1e-7, 1e-9, err_msg=f"`{name}` after step {number}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--kernels", type=int, default=10, help="how many run as kernels")
    parser.add_argument("--device", default="cpu")
    options, failed = parser.parse_args(), []
    gc.set_threshold(100_000)  # tracing makes many small objects, and few of them are garbage
    torch.set_num_threads(1)
    for done, seed in enumerate(range(options.first, options.first + options.programs)):
        if done and done % 100 == 0:
            print(f"{done} done, {len(failed)} failed", flush=True)
        try:
            check(seed, options.device if done < options.kernels else "python")
        except Exception:
            failed.append(seed)
            trouble = traceback.format_exc(limit=-2, chain=False)
            print(f"seed {seed}\n{generate(seed)}\n{trouble}", flush=True)
    kernels = min(options.kernels, options.programs)
    print(f"{options.programs} programs, {kernels} as kernels: {len(failed)} failed {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
