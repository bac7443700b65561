"""Positions within a row, as sums of bounded variables.

They stay symbolic so that the printer can see which are equal, and which are aligned for a vector.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from gdsl.codegen.cuda.scopes import Scope, Value, deepest


class Variable(NamedTuple):
    value: Value
    highest: int  # the lowest is 0


@dataclasses.dataclass(frozen=True)
class Position:
    offset: int = 0
    terms: tuple[tuple[Variable, int], ...] = ()  # each with its factor

    @staticmethod
    def of(value: Value, highest: int) -> Position:
        return Position(0, ((Variable(value, highest), 1),) if highest else ())

    def __add__(self, other: Position | int) -> Position:
        if isinstance(other, int):
            return Position(self.offset + other, self.terms)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        terms = sorted((t for t in factors.items() if t[1]), key=lambda term: term[0].value.name)
        return Position(self.offset + other.offset, tuple(terms))

    def __mul__(self, factor: int) -> Position:
        return Position(
            self.offset * factor, tuple((v, f * factor) for v, f in self.terms if factor)
        )

    def __floordiv__(self, divisor: int) -> Position:
        whole, rest = self._split(divisor)
        if rest.highest < divisor:
            return whole
        common = math.gcd(divisor, rest.alignment)
        rest, divisor = rest._split(common)[0], divisor // common
        shift = f"{rest._bracketed} >> {divisor.bit_length() - 1}"
        code = shift if divisor.bit_count() == 1 else f"gpu.div({rest._narrowed}, {divisor})"
        return whole + rest._derived(code, rest.highest // divisor)

    def __mod__(self, divisor: int) -> Position:
        rest = self._split(divisor)[1]
        if rest.highest < divisor:
            return rest
        common = math.gcd(divisor, rest.alignment)
        (rest, within), divisor = rest._split(common), divisor // common
        mask = f"{rest._bracketed} & {divisor - 1}"
        code = mask if divisor.bit_count() == 1 else f"gpu.rem({rest._narrowed}, {divisor})"
        return rest._derived(code, divisor - 1) * common + within

    def clamped(self, length: int) -> Position:
        """Itself where it lies in `range(length)`, and elsewhere some position that does."""
        if self.lowest >= 0 and self.highest < length:
            return self
        if not self.terms:
            return Position()
        common = math.gcd(length, self.alignment)
        (whole, within), last = self._split(common), length // common - 1
        code = f"gpu.maximum({whole}, 0)" if whole.lowest < 0 else str(whole)
        code = f"gpu.minimum({code}, {last})" if whole.highest > last else code
        return whole._derived(code, max(0, min(last, whole.highest))) * common + within

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> Position:
        """Where this element of a dense `shape` lies in a view with `strides`."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(shape, strides):
            if axes and axes[-1][1] == stride * length:
                axes[-1] = axes[-1][0] * length, stride
            elif length != 1:
                axes.append((length, stride))
        result = Position()
        for axis, (length, stride) in enumerate(axes):
            if stride:
                along = self // math.prod(n for n, _ in axes[axis + 1 :])
                result += (along % length if axis else along) * stride
        return result

    @property
    def lowest(self) -> int:
        return self.offset + sum(v.highest * factor for v, factor in self.terms if factor < 0)

    @property
    def highest(self) -> int:
        return self.offset + sum(v.highest * factor for v, factor in self.terms if factor > 0)

    @property
    def alignment(self) -> int:
        """What all but the offset is a multiple of. For a constant that is 0."""
        return math.gcd(*(factor for _, factor in self.terms))

    @property
    def scopes(self) -> list[Scope]:
        return [variable.value.scope for variable, _ in self.terms]

    def after(self, base: str) -> str:
        return str(self) if not base else base if self == Position() else f"{base} + {self}"

    def __str__(self) -> str:
        parts = [f"{v.value}" if f == 1 else f"{f} * {v.value}" for v, f in self.terms]
        parts += [str(self.offset)] if self.offset or not parts else []
        return " + ".join(parts).replace("+ -", "- ")

    @property
    def _bracketed(self) -> str:
        return f"({self})" if " " in str(self) else str(self)

    @property
    def _narrowed(self) -> str:
        """Division is far cheaper in 32 bits."""
        return f"gpu.uint32({self})" if self.highest < 2**32 else str(self)

    def _split(self, divisor: int) -> tuple[Position, Position]:
        """(whole, rest) with `self == whole * divisor + rest`, where `rest` is never negative."""
        whole = tuple((v, f // divisor) for v, f in self.terms if f // divisor)
        rest = tuple((v, f % divisor) for v, f in self.terms if f % divisor)
        return Position(self.offset // divisor, whole), Position(self.offset % divisor, rest)

    def _derived(self, code: str, highest: int) -> Position:
        if not highest:
            return Position()
        code = f"gpu.int64({code})" if "uint32" in code else code
        return Position.of(deepest(*self.scopes).let("k", code), highest)
