"""Link prediction and recommendation: telling edges from pairs that are no edge."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.graph.graph import Graph
from gdsl.graph.subsets import distinct
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.reshaping import with_edges
from gdsl.nn.module import Module
from gdsl.training import holding_out, top_lists
from gdsl.training.holding_out import HELD_OUT, Ends, with_edge_split
from gdsl.training.joining import Joined, feed_for, is_by_type, of_type
from gdsl.training.objectives import Links, Rankings
from gdsl.training.sampling import negative_edges, num_unlinked
from gdsl.training.task import SEEDS_IN_A_BATCH, Examples, Minibatch, Options, Task, called

_NEGATIVES_IN_A_RANKING = 8
# Every step runs the model on the whole graph, so an epoch is a few large ones.
_STEPS_IN_AN_EPOCH, _BATCH_SIZES = 10, (256, 1 << 17)
_SCORES_IN_AN_EPOCH, _FEWEST_RANKED = 1 << 26, 2000  # to choose an epoch, a sample of lists will do


class Roles(NamedTuple):
    """Where a model's outputs hold each vertex as a source, and as a target."""

    directed: bool  # in the first half of its row, and in the second
    source: str | None = None  # the types, if the outputs are a dict
    target: str | None = None

    @classmethod
    def of(cls, data: Any, directed: bool) -> Roles:
        return cls(directed, *data.relations[0][::2]) if is_by_type(data) else cls(directed)

    def tables(self, outputs: Any) -> tuple[Any, Any]:
        """A pair's logit is the dot product of a row of each."""
        if self.source != self.target and not isinstance(outputs, dict):
            raise DataError(f"The model must give a dict with {self.source!r} and {self.target!r}.")
        sources, targets = of_type(outputs, self.source), of_type(outputs, self.target)
        if getattr(sources, "ndim", 0) != 2 or sources.shape[1:] != targets.shape[1:]:
            raise DataError("The model must return embeddings of one shape, (vertices, width).")
        if not self.directed:
            return sources, targets
        if (width := sources.shape[1]) % 2:
            raise DataError(
                f"The model gives {width} numbers for each vertex, but a directed graph needs an "
                "even number: half for the vertex as a source, and half as a target."
            )
        return sources[:, : width // 2], targets[:, width // 2 :]

    def first_vertices(self, data: Dataset) -> list[int]:
        """The vertex that row 0 of each table stands for."""
        types = data.types if isinstance(data, Joined) else {}
        return [0 if name is None else types[name].start for name in (self.source, self.target)]


@jit
def pair_logits(model: Module, src: Any, dst: Any, roles: Roles, *inputs: Any) -> Any:
    """`dst` has a target for each of `src`, or a row of them."""
    sources, targets = roles.tables(model(*inputs))
    if dst.ndim == 2:
        return (sources[src][:, None] * targets[dst]).sum(-1)
    return (sources[src] * targets[dst]).sum(-1)


@jit
def _require_embeddings(model: Module, roles: Roles, *inputs: Any) -> None:
    """Only traced: nothing is returned, so nothing is computed."""
    roles.tables(model(*inputs))


class LinkTask(Task):
    """Whether two vertices are linked, from the embeddings that `model(graph, x)` gives.

    A link is held as its key, from `Ends.pairs`.
    """

    forward = staticmethod(pair_logits)

    def __init__(self, model: Module, data: Dataset, options: Options) -> None:
        super().__init__(options, None if options.fanouts is None else SEEDS_IN_A_BATCH)
        if options.class_weights:
            raise DataError("The link task draws one negative for each edge, and needs no weights.")
        data = with_edge_split(data)
        self.ends = ends = Ends.of(data)
        self.by_time, seen = holding_out.is_split_by_time(data), holding_out.seen_edges(data)
        self._ranks = options.ranks and ends.recommends
        self.objective = Rankings() if self._ranks else Links()
        self.baseline_name = "best-sellers" if ends.recommends else "preferential attachment"
        self.directed = not (ends.symmetric or self._ranks)
        if ends.recommends and self.directed:  # halves are needless once edges have reverses
            self.directed = not isinstance(data, Joined) and holding_out.is_directed(data.graph)
        self._roles = Roles.of(data, self.directed)
        self._first = np.array(self._roles.first_vertices(data))[:, None]

        self.feed = feed_for(model, options.prepare(with_edges(data, seen)))
        self._feeds = dict.fromkeys(HELD_OUT, self.feed)
        if self.by_time:  # when the test begins, the validation period is past
            past = with_edges(data, holding_out.seen_edges(data, ["test"]))
            self._feeds["test"] = feed_for(model, options.prepare(past))
        _require_embeddings(model.eval(), self._roles, *self.feed.whole)
        self._find_examples(data, seen)
        if options.ranks and self.batch_size is None:
            size = -(-len(self.splits["train"]) // _STEPS_IN_AN_EPOCH)
            self.batch_size = int(np.clip(size, *_BATCH_SIZES))

    def _find_examples(self, data: Dataset, seen: np.ndarray) -> None:
        edges, given = holding_out.predicted_edges(data), holding_out.edge_splits(data)
        earlier = self.ends.pairs(data, edges[seen[edges]])
        if not len(earlier):
            raise DataError("No edge between two different vertices is left to train on.")
        self._links, self._earlier = {"train": distinct(earlier)}, {}
        # Training avoids only the edges that it may see: to avoid the others would reveal them.
        self._negatives = _Negatives(self.ends, self._links["train"])
        self.scored: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        every, drawn = self.ends.pairs(data, edges), earlier[:0]
        for split in (split for split in HELD_OUT if split in given):
            own = self.ends.pairs(data, given[split])
            so_far, new = np.concatenate([earlier, own]), distinct(own[~np.isin(own, earlier)])
            if len(new):
                self._links[split], self._earlier[split] = new, earlier
                real = so_far if self.by_time else every
                negatives = _fixed_negatives(self.ends, new, real, drawn, SPLITS.index(split))
                self.scored[split] = self._labelled(new, negatives)
                drawn = negatives
            earlier = so_far
        self.splits = {split: np.arange(len(keys)) for split, keys in self._links.items()}

    @property
    def metrics(self) -> tuple[str, ...]:
        """With top lists, their recall is the usual one."""
        return (*top_lists.METRICS * bool(self.options.top), *self.objective.metrics)

    @property
    def usual_metric(self) -> str:
        return self.metrics[0]

    def _labelled(self, links: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row of sources and a row of targets, as vertices, and whether each pair is an edge."""
        src, dst = self.ends.places(np.concatenate([links, negatives]))
        vertices = np.stack([self.ends.sources[src], self.ends.targets[dst]])
        return vertices, np.arange(len(src)) < len(links)

    def examples(self, batch: Minibatch) -> Examples:
        links = self._links["train"][batch.ids]
        if self._ranks:
            links = links[ranked] if (ranked := self._negatives.can_rank(links)).any() else links
            others = self._negatives.draw(links, batch.key, _NEGATIVES_IN_A_RANKING)
            src, dst = self.ends.places(np.column_stack([links, others]))
            src, dst = self.ends.sources[src[:, 0]], self.ends.targets[dst]
            targets = np.zeros(len(src), np.int32)
        else:
            (src, dst), targets = self._labelled(
                links, self._negatives.draw(links, batch.key)[:, 0]
            )
        inputs, first = self.feed.whole, self._first
        if self.options.fanouts is not None:
            seeds = distinct(np.concatenate([src, dst.ravel()]))
            src, dst, first = (np.searchsorted(seeds, vertices) for vertices in (src, dst, first))
            inputs = self.feed.around(seeds, self.options.fanouts, batch.key + 1)
        return Examples(targets, (src - first[0], dst - first[1], self._roles, *inputs))

    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        vertices, targets = self.scored[split]
        inputs = self._feeds[split].whole
        return pair_logits(model, *(vertices - self._first), self._roles, *inputs), targets

    def scores(
        self, model: Module, split: str, metrics: Iterable[str], quick: bool = False
    ) -> dict[str, float]:
        of_lists = [name for name in metrics if name in top_lists.METRICS]
        found = super().scores(model, split, [name for name in metrics if name not in of_lists])
        if not (found and of_lists):
            return found
        sources, targets = self._roles.tables(called(model, *self._feeds[split].whole))
        sources = sources[self.ends.sources - self._first[0]]
        ranked = self._ranked(split, sources, targets[self.ends.targets - self._first[1]], quick)
        return found | {name: ranked[name] for name in of_lists}

    def baseline(self, split: str) -> dict[str, float]:
        """By the number of earlier edges at the target, and unless it recommends, at the source."""
        ends, (vertices, truth) = self.ends, self.scored[split]
        earlier = ends.graph(self._earlier[split])
        counts = (earlier._degree(end) + 1.0 for end in ("src", "dst"))
        of_source, of_target = (np.log(count / count.mean()) for count in counts)
        logits = of_target[np.searchsorted(ends.targets, vertices[1])]
        if not ends.recommends:
            logits = logits + of_source[np.searchsorted(ends.sources, vertices[0])]
        found = self.objective.scores(self.objective.metrics, logits, truth)
        if self.options.top:
            alike = np.ones((len(ends.sources), 1), np.float32)
            place = np.argsort(np.argsort(-of_target, kind="stable"))  # so that none tie
            found |= self._ranked(split, alike, -place[:, None].astype(np.float32), False)
        return found

    def _ranked(self, split: str, sources: Any, targets: Any, quick: bool) -> dict[str, float]:
        truth, known = self.ends.graph(self._links[split]), self.ends.graph(self._earlier[split])
        rows = distinct(truth.src)
        if quick and len(rows) > (most := max(_SCORES_IN_AN_EPOCH // len(targets), _FEWEST_RANKED)):
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        lists = top_lists.top_lists(sources, targets, known, rows, self.options.top or 0)
        return top_lists.recall_and_ndcg(lists, rows, truth)


class _Negatives:
    """Pairs that are none of the links `taken`."""

    def __init__(self, ends: Ends, taken: np.ndarray) -> None:
        self._ends = ends
        self._graph: Graph = ends.graph(taken)
        self._has_room = num_unlinked(self._graph, np.arange(len(ends.sources))) > 0
        if not self._has_room.any():
            raise DataError("Every pair of vertices is linked, so there is no link to predict.")

    def can_rank(self, links: np.ndarray) -> np.ndarray:
        return self._has_room[links // len(self._ends.targets)]

    def draw(self, links: np.ndarray, key: int, count: int = 1) -> np.ndarray:
        """A row for each link. To recommend is to choose for one source, so that one is kept."""
        src = np.random.default_rng([key, 1]).choice(np.flatnonzero(self._has_room), len(links))
        if self._ends.recommends:
            src = np.where(self.can_rank(links), links // len(self._ends.targets), src)
        dst = negative_edges(self._graph, src, count, seed=key)
        return src[:, None] * len(self._ends.targets) + dst


def _fixed_negatives(
    ends: Ends, links: np.ndarray, real: np.ndarray, used: np.ndarray, key: int
) -> np.ndarray:
    """One for each of `links`, that is neither `real` nor `used` by another split."""
    negatives = _Negatives(ends, real).draw(links, key)[:, 0]
    taken = ends.graph(used)
    if (shared := np.isin(negatives, taken.src * len(ends.targets) + taken.dst)).any():
        try:
            others = _Negatives(ends, np.concatenate([real, used]))
        except DataError:
            raise DataError(
                "Too few pairs are unlinked to give validation and the test negatives of their "
                "own. Do without validation: --split 0.9,0,0.1"
            ) from None
        negatives[shared] = others.draw(links[shared], key + len(SPLITS))[:, 0]
    return negatives
