"""PyG's `NeighborLoader` and `LinkNeighborLoader` on our sampler, where its extensions are absent.

Both ask `NeighborSampler._sample` for each batch. Negatives and features are left to PyG.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import torch_geometric.typing as pyg_features
from torch_geometric.sampler import HeteroSamplerOutput, NeighborSampler, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from gdsl.errors import DataError
from gdsl.graph.host_views import as_array
from gdsl.graph.in_edges import InEdges, Rules
from gdsl.graph.neighbour_sampling import Followed, Neighbourhood
from gdsl.graph.validation import checked_ids
from gdsl.training.edge_times import checked_times
from gdsl.training.sampling import checked_fanouts

_UNTYPED = None, None, None  # the one relation of a `Data`
_FEATURES = "WITH_EDGE_TIME_NEIGHBOR_SAMPLE", "WITH_WEIGHTED_NEIGHBOR_SAMPLE"


def install(note: Callable[[Any, str], None]) -> list[Callable[[], None]]:
    """Returns what undoes it. `note(subject, outcome)` adds to the report."""
    if pyg_features.WITH_PYG_LIB or pyg_features.WITH_TORCH_SPARSE:
        return []
    construct = NeighborSampler.__init__

    @functools.wraps(construct)
    def constructed(sampler: Any, *args: Any, **keywords: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*without a 'pyg-lib' installation")
            construct(sampler, *args, **keywords)
        _in_edges(sampler)  # now, or every forked worker would do it in every epoch

    def sample(sampler: Any, seed: Any, seed_time: Any = None, **_: Any) -> Any:
        output = _sample(sampler, seed, seed_time)
        note(NeighborSampler, "accelerated")
        return output

    changes: list[tuple[Any, str, Any]] = [(pyg_features, name, True) for name in _FEATURES]
    changes += [(NeighborSampler, "__init__", constructed), (NeighborSampler, "_sample", sample)]
    undo: list[Callable[[], None]] = []
    for owner, name, new in changes:
        undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, new)
    return undo


def _in_edges(sampler: Any) -> dict[Any, InEdges]:
    """Each relation, from PyG's CSC arrays. An edge's id is its position in those."""
    if "_gdsl_in_edges" not in vars(sampler):
        relations = sampler.edge_types if sampler.is_hetero else [_UNTYPED]
        sampler._gdsl_in_edges = {r: _converted(sampler, r) for r in relations}
    return sampler._gdsl_in_edges


def _converted(sampler: Any, relation: Any) -> InEdges:
    key = sampler.to_rel_type[relation] if sampler.is_hetero else None
    colptr, row = (
        (sampler.colptr_dict[key], sampler.row_dict[key]) if key else (sampler.colptr, sampler.row)
    )
    counts, of = _num_nodes(sampler), f" of {relation}" if key else ""
    neighbours = checked_ids(f"edge_index[0]{of}", row, counts[relation[0]])
    start, count = as_array(colptr, "colptr").astype(np.int64), len(neighbours)
    if len(start) <= counts[relation[2]]:  # the last vertices have no edges
        start = np.pad(start, (0, counts[relation[2]] + 1 - len(start)), "edge")
    if start[0] != 0 or start[-1] != count or (np.diff(start) < 0).any():
        raise DataError(
            f"The edges{of} are not sorted by target, or name a vertex that is not there."
        )
    edges = InEdges(start, np.arange(count, dtype=np.int32), neighbours)
    if (weight := _entry(sampler.edge_weight, key)) is not None:
        weight = as_array(weight, "weight_attr")
        if weight.shape != (count,) or not (np.isfinite(weight) & (weight >= 0)).all():
            raise DataError(f"`weight_attr`{of} needs a finite number from 0 up for each edge.")
        edges = edges.by_weight(weight)
    if (time := _entry(sampler.edge_time, key)) is not None:
        return edges.by_time(checked_times(f"time_attr{of}", time, count, "edges"))
    if (time := _entry(sampler.node_time, relation[0])) is not None:
        times = checked_times(f"time_attr{of}", time, counts[relation[0]], "source vertices")
        return edges.by_time(times[neighbours])
    return edges


def _entry(given: Any, key: Hashable) -> Any:
    return given.get(key) if isinstance(given, dict) else given


def _num_nodes(sampler: Any) -> dict[Any, int]:
    counts = sampler.num_nodes if sampler.is_hetero else {None: sampler.num_nodes}
    return {kind: count or 0 for kind, count in counts.items()}


def _seed_times(sampler: Any, seeds: dict[Any, np.ndarray], seed_time: Any) -> np.ndarray:
    parts = []
    for kind, ids in seeds.items():
        time, own = _entry(seed_time, kind), _entry(sampler.node_time, kind)
        if time is None and own is None:
            raise DataError("The seeds have no time. Pass `input_time` or `edge_label_time`.")
        time = own[torch.from_numpy(ids.astype(np.int64))] if time is None else time
        parts.append(checked_times("input_time", time, len(ids), "seeds"))
    return np.concatenate(parts)


def _sample(sampler: Any, seed: Any, seed_time: Any) -> Any:
    is_typed, is_induced = isinstance(seed, dict), sampler.subgraph_type == SubgraphType.induced
    if sampler.temporal_strategy not in ("uniform", "last"):
        raise DataError(
            f"`temporal_strategy` is {sampler.temporal_strategy!r}, not 'uniform' or 'last'."
        )
    if is_induced and sampler.disjoint:
        raise DataError("As in PyG, a disjoint or temporal sample cannot be induced.")
    counts, edges = _num_nodes(sampler), _in_edges(sampler)
    given = seed if is_typed else {None: seed}
    seeds = {kind: checked_ids("input_nodes", ids, counts[kind]) for kind, ids in given.items()}
    fanouts = sampler.num_neighbors.get_mapped_values(sampler.edge_types if is_typed else None)
    relations = []
    for relation, in_edges in edges.items():
        limits = fanouts[sampler.to_rel_type[relation]] if is_typed else fanouts
        limits = checked_fanouts(limits, "num_neighbors")
        relations.append(Followed(relation[0], relation[2], in_edges, limits))
    # From PyTorch's generator, which `manual_seed` sets and each worker has its own of.
    key = int(torch.randint(2**62, (), device="cpu"))
    rules = Rules(sampler.replace, inclusive=True, latest=sampler.temporal_strategy == "last")
    times = _seed_times(sampler, seeds, seed_time) if sampler.is_temporal else None
    found = Neighbourhood(counts, relations, seeds, key, rules, sampler.disjoint, times)
    if is_induced:
        found.induce()
    fields: dict[str, Any] = {name: {} for name in ("row", "col", "edge", "num_sampled_edges")}
    for relation, sampled in zip(edges, found.edges):
        graph = sampled.graph((found.size(relation[0]), found.size(relation[2])))
        row, col = (torch.from_numpy(ids.astype(np.int64)) for ids in graph._ids.values())
        if getattr(sampler, "sample_direction", None) == "backward":
            row, col, relation = col, row, relation[::-1]
        fields["row"][relation], fields["col"][relation] = row, col
        fields["edge"][relation] = torch.from_numpy(sampled.edge_ids)
        fields["num_sampled_edges"][relation] = sampled.hop_sizes
    fields["node"] = {kind: torch.from_numpy(found.node_ids(kind)) for kind in counts}
    fields["num_sampled_nodes"] = found.hop_sizes
    if sampler.disjoint:
        fields["batch"] = {kind: torch.from_numpy(found.seed_numbers(kind)) for kind in counts}
    if is_induced:  # its edges belong to no hop
        del fields["num_sampled_nodes"], fields["num_sampled_edges"]
    if is_typed:
        return HeteroSamplerOutput(**fields)
    return SamplerOutput(**{name: next(iter(entries.values())) for name, entries in fields.items()})
