"""The interatomic potential beside e3nn, and layers over pairs of edges beside PyTorch."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ase
import ase.io
import geometry_peers as peers
import numpy as np
import scipy.sparse
import torch

import gdsl
from gdsl import nn
from gdsl.bench.harness import keep_freed_memory, median_seconds, table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import potential

Lines = Iterator[list[Any]]
HEADER = ["work", "gdsl", "against", "theirs", "ratio", "target"]


def race(work: str, target: str, forms: dict[str, Callable[[], Any]]) -> list[Any]:
    first = {name: np.asarray(form()) for name, form in forms.items()}
    for name, found in first.items():
        if np.abs(found - first["gdsl"]).max() > 2e-3 * np.abs(found).max():
            sys.exit(f"In {work}, {name} and gdsl differ, so their times cannot be compared.")
    for form in [*forms.values()] * 3:  # TorchScript optimises on its later calls
        form()
    seconds = median_seconds(forms, 2)
    ours, best = seconds.pop("gdsl"), min(seconds, key=seconds.__getitem__)
    return [f"{work}, ms", 1e3 * ours, best, 1e3 * seconds[best], seconds[best] / ours, target]


def molecules(count: int) -> list[ase.Atoms]:
    return ase.io.read(Path(os.environ["GDSL_DATA"]) / "acac" / "train_300K.xyz", f":{count}")


def solid(atoms: int) -> ase.Atoms:
    """A shaken lattice at 0.1 atoms in a cubic Å, as dense as water."""
    rng, side = np.random.default_rng(0), round(atoms ** (1 / 3))
    sites = np.indices([side] * 3).reshape(3, -1).T
    positions = 2.15 * sites + rng.normal(0, 0.2, sites.shape)
    return ase.Atoms(rng.choice([1, 6, 8], len(sites)), positions, cell=[2.15 * side] * 3, pbc=True)


def tensors(graph: gdsl.Graph, *arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(x) for x in (graph.src, graph.dst, *arrays)]


def training(options: Any) -> Lines:
    for size in options.batches:
        model, frames = potential.Potential(options.channels, options.depth), molecules(size)
        baseline = np.full(119, frames[0].get_potential_energy() / len(frames[0]))
        arguments, *rest = *potential.inputs(frames), *potential.labels(frames, baseline)
        twin, ours = (
            peers.Potential(model, potential),
            (model, nn.Adam(model.parameters()), arguments, *rest),
        )
        adam = torch.optim.Adam(twin.parameters(), fused=True)
        theirs = functools.partial(
            peers.potential_step, twin, adam, tensors(*arguments), *map(torch.tensor, rest)
        )
        forms = {"gdsl": functools.partial(potential.step, *ours), "e3nn": theirs}
        yield race(f"potential's step on {size} molecules", "5", forms)
        mine, other = gdsl.explain(potential.step, *ours).peak_bytes, peers.peak_bytes(theirs)
        yield ["its buffers, MB", mine / 1e6, "e3nn", other / 1e6, other / mine, "5"]


def forces(options: Any) -> Lines:
    """Both systems get gdsl's neighbour list, which is faster than ASE's."""
    model, atoms = potential.Potential(options.channels, options.depth), solid(options.atoms)
    twin = peers.Potential(model, potential).eval().requires_grad_(False)

    def ours(atoms: ase.Atoms) -> Any:
        return model(*potential.inputs([atoms])[0])[1]

    forms = {
        "gdsl": functools.partial(ours, atoms),
        "e3nn": lambda: twin(*tensors(*potential.inputs([atoms])[0]))[1].numpy(),
    }
    yield race(f"forces on {len(atoms):,} periodic atoms", "10", forms)
    ours(larger := atoms.repeat((5, 2, 1)))
    large, small = median_seconds({0: lambda: ours(larger), 1: forms["gdsl"]}, 2).values()
    yield ["ten times the atoms, ms", 1e3 * large, "a tenth", 1e3 * small, large / small, "≤ 12"]


@gdsl.edge
def other_bonds(e: Any, h: Any) -> Any:
    return sum(h[k] for k in e.src.in_edges if k.src != e.dst)


def bond_messages(weights: Any, graph: gdsl.Graph, h: Any, position: Any) -> Any:
    start = h
    for weight in weights:
        h = nn.relu(start + other_bonds(graph, h) @ weight)
    return (h * h).mean()


@gdsl.edge
def angles(e: Any, m: Any, position: Any, down: Any, angle: Any) -> Any:
    def term(k: Any) -> Any:
        cosine = (position[e.dst] - position[e.src]) @ (position[k.src] - position[k.dst]) / 25
        return nn.silu(m[k] @ down) * (np.cos(np.arange(len(angle)) * cosine) @ angle)

    return sum(term(k) for k in e.src.in_edges if k.src != e.dst)


def directional(weights: Any, graph: gdsl.Graph, m: Any, position: Any) -> Any:
    for down, angle, up in zip(weights[::3], weights[1::3], weights[2::3]):
        m = m + nn.silu(angles(graph, m, position, down, angle) @ up / 10)
    return (m * m).mean()


@gdsl.jit
def our_step(loss_of: Any, weights: Any, optimizer: Any, *data: Any) -> Any:
    optimizer.minimize(loss := loss_of(weights, *data))
    return loss


def their_step(loss_of: Any, weights: Any, optimizer: Any, *data: Any) -> float:
    optimizer.zero_grad()
    (loss := loss_of(weights, *data)).backward()
    optimizer.step()
    return loss.item()


def over_pairs(
    options: Any, work: str, model: Any, cutoff: float, count: int, shapes: Any
) -> Lines:
    """Each system lists its pairs of edges once, before it is timed."""
    rng, frames = np.random.default_rng(0), molecules(max(int(count * options.scale), 1))
    position = np.concatenate([x.positions for x in frames], dtype=np.float32)
    ids = np.repeat(np.arange(len(frames)), len(frames[0]))
    graph, _ = gdsl.radius_graph(position, cutoff, graph_ids=ids)
    src, dst, edges = graph.src, graph.dst, np.arange(graph.num_edges)
    leaves, enters = (
        scipy.sparse.csr_array((edges >= 0, (edges, end)), (len(edges), len(ids)))
        for end in (src, dst)
    )
    outer, inner = (leaves @ enters.T).nonzero()
    back = src[inner] == dst[outer]
    named = {
        "src": src,
        "dst": dst,
        "outer": outer[~back],
        "inner": inner[~back],
        "reverse": inner[back],
    }
    indices = {name: torch.tensor(x, dtype=torch.long) for name, x in named.items()}
    rows = rng.standard_normal((len(edges), shapes[0][0]), np.float32)
    arrays = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    ours = [nn.Parameter(x.copy()) for x in arrays]
    forms = {"gdsl": functools.partial(our_step, model, ours, nn.Adam(ours), graph, rows, position)}
    eager = getattr(peers, model.__name__)
    for name in ("PyTorch", "torch.compile")[: 2 - options.eager]:
        weights, loss_of = (
            list(map(peers.learned, arrays)),
            eager if name == "PyTorch" else torch.compile(eager),
        )
        data = torch.tensor(rows), torch.tensor(position), indices
        adam = torch.optim.Adam(weights, fused=True)
        forms[name] = functools.partial(their_step, loss_of, weights, adam, *data)
    yield race(f"{work} step on {len(edges):,} edges", "2", forms)


CASES: dict[str, Callable[[Any], Lines]] = {
    "training": training,
    "forces": forces,
    "dimenet": lambda x: over_pairs(
        x, "DimeNet-style", directional, 5.0, 32, [(128, 64), (7, 64), (64, 128)] * 4
    ),
    "dmpnn": lambda x: over_pairs(x, "D-MPNN", bond_messages, 1.7, 200, [(300, 300)] * 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--batches", type=int, nargs="+", default=[5, 32], help="molecules in each")
    parser.add_argument("--atoms", type=int, default=1000)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="of the batches for pairs of edges"
    )
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    keep_freed_memory()
    gdsl.seed(0)
    print(table(HEADER, [line for case in options.cases for line in CASES[case](options)]))


if __name__ == "__main__":
    main()
