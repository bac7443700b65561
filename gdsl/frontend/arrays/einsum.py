"""`np.einsum` as pairwise contractions in the cheapest order, and `dot` and `tensordot` on top."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import integers, shaping
from gdsl.frontend.arrays.arithmetic import matmul, promoted, shapes_differ, where
from gdsl.frontend.arrays.sparse_tables import SparseTable, sparse_table
from gdsl.frontend.arrays.tracer import Tracer, as_tracer

# Costs assume these sizes, since a trace serves every number of rows.
_ROWS, _EDGES = 1_000, 10_000
_MOST_SEARCHED = 5  # operands. With more, the cheapest pair goes first
_LEAST_TERM_COST = 4  # a term that is written out on its own fills no vector register


class _Term(NamedTuple):
    """What an operand's cost depends on."""

    letters: str
    repeats: int  # how many vertices or edges have one of their own


class _Operand(NamedTuple):
    array: Any
    letters: str

    @property
    def term(self) -> _Term:
        node, is_global = self.array.node, not (self.array.scope and self.array.node.space)
        return _Term(self.letters, 1 if is_global else _EDGES if node.on_edges else _ROWS)

    def laid_out(self, wanted: str) -> Any:
        """With its axes in that order, and length 1 for the letters that it lacks."""
        order = [self.letters.index(c) for c in wanted if c in self.letters]
        x = self.array.transpose(order or None)
        return x[tuple(slice(None) if c in self.letters else None for c in wanted)]

    def length(self, letters: str) -> list[int]:
        return [self.array.example_shape[self.letters.index(c)] for c in letters]


def dot(left: Any, right: Any) -> Tracer:
    a, b = as_tracer(left), as_tracer(right)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, ([-1], [-2]))


def tensordot(left: Any, right: Any, axes: Any = 2) -> Tracer:
    a, b = as_tracer(left), as_tracer(right)
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    letters = [[chr(ord(first) + i) for i in range(x.ndim)] for first, x in (("a", a), ("A", b))]
    for i, j in zip(*map(np.atleast_1d, pairs)):
        letters[1][j] = letters[0][i]
    joined = "".join(letters[0] + letters[1])
    kept = "".join(letter for letter in joined if joined.count(letter) == 1)
    return einsum(f"{''.join(letters[0])},{''.join(letters[1])}->{kept}", a, b)


def einsum(subscripts: Any, *operands: Any, optimize: Any = None) -> Tracer:
    if not isinstance(subscripts, str):
        raise CompileError("`np.einsum` needs its subscripts as a string.", "As in `'ij,j->i'`.")
    tracers = promoted(operands, "i")
    terms, result = explicit_subscripts(subscripts, tracers)
    pending = [_Operand(*_without_diagonals(x, term)) for x, term in zip(tracers, terms)]
    return integers.typed(_Einsum(pending, result).computed(), operands, may_grow=True)


def explicit_subscripts(subscripts: str, tracers: Sequence[Tracer]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with digits in place of `...`."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms, longest = [], 0
    for term, x in zip(given.split(","), tracers):
        extra = x.ndim - len(term.replace("...", ""))
        terms.append(term.replace("...", "9876543210"[10 - max(extra, 0) :]))
        longest = max(longest, extra)
    if len(given.split(",")) != len(tracers) or any(
        len(t) != x.ndim for t, x in zip(terms, tracers)
    ):
        raise shapes_differ(f"apply the subscripts {subscripts!r} to", tracers)
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = result.replace("...", "9876543210"[10 - longest :])
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        advice = "Each letter of the result must be an operand's, and stand there once."
        raise shapes_differ(f"apply the subscripts {subscripts!r} to", tracers, advice)
    return terms, result


def _without_diagonals(x: Tracer, term: str) -> tuple[Tracer, str]:
    for letter in dict.fromkeys(term):
        while term.count(letter) > 1:
            first, last = term.index(letter), term.rindex(letter)
            shape = [x.example_shape[i] if i in (first, last) else 1 for i in range(x.ndim)]
            x = where(np.eye(shape[first], shape[last], dtype=bool).reshape(shape), x, 0).sum(last)
            term = term[:last] + term[last + 1 :]
    return x, term


def _among(letters: str, others: str, present: bool = True) -> str:
    return "".join(c for c in dict.fromkeys(letters) if (c in others) == present)


def _without(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [x for i, x in enumerate(items) if i not in places]


class _Einsum:
    def __init__(self, operands: list[_Operand], result: str) -> None:
        self.operands, self.result = operands, result
        self.sizes: dict[str, int] = {}
        self.broadcast = ""  # the letters whose lengths differ
        for x in operands:
            for c, n in zip(x.letters, x.array.example_shape):
                self.broadcast += c * (self.sizes.get(c, n) != n)
                self.sizes[c] = max(self.sizes.get(c, n), n)
        self.tables = [(x, found) for x in operands if (found := sparse_table(x.array))]
        data = [x for x in operands if x.array.rows and not any(x is y for y, _ in self.tables)]
        leading = [x.letters[0] for x in sorted(data, key=lambda x: -x.array.example_shape[0])]
        # The letter of whole arrays' rows. While it stays first, their number is not fixed.
        self.rows = "" if any(x.array.scope for x in operands) else "".join(leading[:1])
        self.rows = result[0] if self.rows and result[:1] in leading else self.rows
        self.sizes |= dict.fromkeys(self.rows, _ROWS)

    def computed(self) -> Tracer:
        for operand, table in self.tables:
            self._skip_zeros(operand, table)
        pending = self.operands
        pending = [
            self._summed(x, self._needed(_without(pending, [i]))) for i, x in enumerate(pending)
        ]
        for i, j in self._cheapest([x.term for x in pending])[1]:
            rest = _without(pending, (i, j))
            pending = [*rest, self._product(pending[i], pending[j], self._needed(rest))]
        return pending[0].laid_out(self.result).copy()

    def _needed(self, later: Sequence[_Operand | _Term]) -> str:
        return self.result + "".join(x.letters for x in later)

    def _size(self, letters: str) -> int:
        return math.prod(self.sizes[c] for c in set(letters))

    def _cheapest(self, terms: list[_Term]) -> tuple[int, list[tuple[int, int]]]:
        """The multiplications and stores of the best order, and its pairs. A product goes last."""
        if len(terms) == 1:
            return 0, []
        steps = []
        for i, j in itertools.combinations(range(len(terms)), 2):
            rest, letters = _without(terms, (i, j)), terms[i].letters + terms[j].letters
            made = _Term(
                _among(letters, self._needed(rest)), max(terms[i].repeats, terms[j].repeats)
            )
            cost = made.repeats * (self._size(letters) + self._size(made.letters))
            steps.append((cost, (i, j), [*rest, made]))
        orders = []
        for cost, pair, left in steps if len(terms) <= _MOST_SEARCHED else [min(steps)]:
            later, pairs = self._cheapest(left)
            orders.append((cost + later, [pair, *pairs]))
        return min(orders)

    def _summed(self, x: _Operand, needed: str) -> _Operand:
        axes = tuple(i for i, c in enumerate(x.letters) if c not in needed)
        return _Operand(x.array.sum(axes), _among(x.letters, needed)) if axes else x

    def _product(self, x: _Operand, y: _Operand, needed: str) -> _Operand:
        x, y = (y, x) if self.rows and self.rows in _among(y.letters, x.letters, False) else (x, y)
        order = _among(self.rows + x.letters + y.letters, x.letters + y.letters)
        shared, summed = _among(x.letters, y.letters), _among(x.letters + y.letters, needed, False)
        is_plain = bool(shared) and shared == summed and x.length(shared) == y.length(shared)
        for a, weight in ((x, y), (y, x)) if is_plain else ():  # which can go to BLAS
            left, right = _among(a.letters, shared, False), _among(weight.letters, shared, False)
            if weight.term.repeats == 1 and (
                len(shared) == 1 or (right and not _among(self.rows, shared))
            ):
                inner, outer = math.prod(a.length(shared)), weight.length(right)
                rows = a.laid_out(left + shared)
                matrix = _Operand(Tracer(weight.array.whole()), weight.letters).laid_out(
                    shared + right
                )
                product = matmul(
                    rows.reshape(*rows.shape[: len(left)], inner),
                    matrix.reshape(inner, math.prod(outer)),
                )
                return _Operand(product.reshape((*product.shape[:-1], *outer)), left + right)
        return self._summed(_Operand(x.laid_out(order) * y.laid_out(order), order), needed)

    def _skip_zeros(self, operand: _Operand, table: SparseTable) -> None:
        """Multiply the operands that index a table by one term for each non-zero, if that pays."""
        others, letters = [x for x in self.operands if x is not operand], operand.letters
        if len(others) == len(self.operands) or _among(letters, self.rows + self.broadcast):
            return

        def width(x: _Operand) -> int:
            return x.term.repeats * self._size(_among(x.letters, letters, False))

        partners = sorted((x for x in others if _among(x.letters, letters)), key=width)
        rest = [x for x in others if not _among(x.letters, letters)]
        stages = [self._needed([*partners[i + 1 :], *rest]) for i in range(len(partners))]
        cost, made, positions = 0, _Term("", 1), table.positions
        for x, needed in zip(partners, stages):
            both = made.letters + _among(x.letters, letters, False)
            repeats = max(made.repeats, x.term.repeats)
            cost += repeats * len(positions) * max(self._size(both), _LEAST_TERM_COST)
            positions = list({_kept(at, letters, needed) for at in positions})
            made = _Term(_among(both, needed), repeats)
        made = made._replace(letters=made.letters + _among(letters, self._needed(rest)))
        cost += (
            made.repeats * self._size(made.letters)
            + self._cheapest([*(x.term for x in rest), made])[0]
        )
        parts = self._size(_among(letters, self._needed(rest)))
        if not partners or parts > len(table.positions) * _LEAST_TERM_COST:
            return
        if cost < self._cheapest([x.term for x in self.operands])[0]:
            blocks = {at: _Operand(value, "") for at, value in table.entries()}
            for x, needed in zip(partners, stages):
                blocks = self._times(blocks, letters, x, needed)
            self.operands = [*rest, self._stacked(blocks, letters, self._needed(rest))]

    def _times(self, blocks: _Blocks, letters: str, x: _Operand, needed: str) -> _Blocks:
        """The blocks of a table with the axes `letters`, each times its slice of `x`."""
        own, slices, sums = _among(x.letters, letters, False), {}, _Blocks()
        for at, block in blocks.items():
            key = tuple(at[letters.index(c)] if c in letters else None for c in x.letters)
            if key not in slices:
                slices[key] = x.array[tuple(slice(None) if i is None else i for i in key)]
            term = self._product(block, _Operand(slices[key], own), needed)
            if (place := _kept(at, letters, needed)) in sums:
                term = term._replace(array=sums[place].array + term.array)
            sums[place] = term
        return sums

    def _stacked(self, blocks: _Blocks, letters: str, needed: str) -> _Operand:
        (first, own), kept = next(iter(blocks.values())), _among(letters, needed)
        axis, zeros = int(own[:1] == self.rows != ""), _Operand(np.zeros_like(first), own)
        places = itertools.product(*(range(self.sizes[c] if c in kept else 1) for c in letters))
        stacked = shaping.stack([blocks.get(at, zeros).array for at in places], axis)
        shape = *first.shape[:axis], *(self.sizes[c] for c in kept), *first.shape[axis:]
        return _Operand(stacked.reshape(shape), own[:axis] + kept + own[axis:])


_Blocks = dict[tuple[int, ...], _Operand]  # by position in a table, which is 0 on a summed axis


def _kept(position: tuple[int, ...], letters: str, needed: str) -> tuple[int, ...]:
    return tuple(i if c in needed else 0 for i, c in zip(position, letters))
