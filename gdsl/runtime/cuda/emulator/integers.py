"""What PTX's integer, bit and predicate instructions compute."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdsl.runtime.cuda.emulator.parser import TYPES

Array = np.ndarray
BOOL, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]


class Meaning(NamedTuple):
    function: Callable[..., Array]
    result: np.dtype
    inputs: tuple[np.dtype, ...]


def _bits(x: Array) -> int:
    return 8 * x.itemsize


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _wider(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _mul_wide(a: Array, b: Array) -> Array:
    return np.multiply(a, b, dtype=_wider(a.dtype))


def _mul_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_mul_wide(a, b) >> _bits(a)).astype(a.dtype)
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (_unsigned(a), _unsigned(b)))
    first = a1 * b0 + (a0 * b0 >> 32)
    second = a0 * b1 + (first & 0xFFFFFFFF)
    high = (a1 * b1 + (first >> 32) + (second >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _shift(function: np.ufunc) -> Callable[[Array, Array], Array]:
    # PTX and NumPy agree that a shift by the whole width leaves only the sign.
    return lambda a, by: function(a, np.minimum(by, _bits(a)).astype(a.dtype))


_left, _right = _shift(np.left_shift), _shift(np.right_shift)


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | (a >> distance)
    return np.bitwise_count(a).astype(U32)


def _reverse_bits(a: Array) -> Array:
    flipped = np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little")
    return flipped.view(a.dtype)


def _extract_field(a: Array, start: Array, length: Array) -> Array:
    start, length = start & 255, length & 255
    spare = _bits(a) - np.minimum(length, _bits(a))
    return _right(_left(_right(a, start), spare), spare) * (length > 0)


def _insert_field(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = _left(_left(np.ones(1, base.dtype), length & 255) - 1, start & 255)
    return (base & ~mask) | (_left(field, start & 255) & mask)


def _join(low: Array, high: Array) -> Array:
    return low.astype(U64) | (high.astype(U64) << 32)


def _permute_bytes(a: Array, b: Array, selectors: Array) -> Array:
    both, result = _join(a, b), np.zeros(1, U32)
    for k in range(4):
        selector = selectors >> (4 * k)
        byte = (both >> (8 * (selector & 7))).astype(U32) & 255
        result = result | (np.where(selector & 8, (byte >> 7) * 255, byte) << (8 * k))
    return result


def _funnel_shift(direction: str, mode: str) -> Callable[..., Array]:
    def shift(low: Array, high: Array, by: Array) -> Array:
        by = by & 31 if mode == "wrap" else np.minimum(by, 32)
        return (_join(low, high) >> (by if direction == "r" else 32 - by)).astype(U32)

    return shift


_PRODUCTS: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _mul_high, "wide": _mul_wide}

_UNARY: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "neg": np.negative,
    "not": np.invert,
    "brev": _reverse_bits,
}
_BINARY: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COUNTS: dict[str, Callable[..., Array]] = {
    "popc": lambda a: np.bitwise_count(a).astype(U32),
    "clz": lambda a: _bits(a) - _bit_length(a),
    "bfind": lambda a: _bit_length(np.where(a < 0, ~a, a)) - 1,
}
COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def meaning(operation: str, dtype: np.dtype) -> Meaning | None:
    """The meaning of an opcode, given as what precedes its type and that type."""
    match operation.split("."):
        case [name] if name in _UNARY:
            return Meaning(_UNARY[name], dtype, (dtype,))
        case [name] if name in _BINARY:
            return Meaning(_BINARY[name], dtype, (dtype, dtype))
        case [name] if name in _COUNTS:
            return Meaning(_COUNTS[name], U32, (dtype,))
        case ["shl" | "shr" as name]:
            return Meaning(_left if name == "shl" else _right, dtype, (dtype, U32))
        case ["mul" | "mad" as name, part] if part in _PRODUCTS:
            product, result = _PRODUCTS[part], _wider(dtype) if part == "wide" else dtype
            if name == "mul":
                return Meaning(product, result, (dtype, dtype))
            return Meaning(lambda a, b, c: product(a, b) + c, result, (dtype, dtype, result))
        case ["setp", test] if _UNSIGNED_COMPARISONS.get(test, test) in COMPARISONS:
            return Meaning(COMPARISONS[_UNSIGNED_COMPARISONS.get(test, test)], BOOL, (dtype, dtype))
        case ["bfe"]:
            return Meaning(_extract_field, dtype, (dtype, U32, U32))
        case ["bfi"]:
            return Meaning(_insert_field, dtype, (dtype, dtype, U32, U32))
        case ["prmt"]:
            return Meaning(_permute_bytes, U32, (U32, U32, U32))
        case ["shf", "l" | "r" as direction, "wrap" | "clamp" as mode]:
            return Meaning(_funnel_shift(direction, mode), U32, (U32, U32, U32))
    return None


WITH_CARRY = re.compile(r"(add|sub|mad)(c?)(?:\.(lo|hi))?(\.cc)?\.[us](32|64)")


def add_with_carry(
    name: str, part: str | None, values: list[Array], carry: Array
) -> tuple[Array, Array]:
    """The result of `add`, `sub` or `mad` on multi-word integers, and its carry or borrow."""
    a = _PRODUCTS[part](values[0], values[1]) if part else values[0]
    a, b = _unsigned(a), _unsigned(values[-1])
    if name == "sub":
        return a - b - carry, (a < b) | ((a == b) & carry)
    total = a + b + carry
    return total, (total < a) | ((total == a) & carry)
