"""Counts of bytes, as people write them."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import Any

from gdsl.errors import DataError

# A comma may only group thousands: "1,5GB" is not 15 GB, and "1,500GB" could be either.
_NUMBER = r"\d{1,3}(?:,\d{3})+(?= ?b?$)|\d{1,20}(?:\.\d*)?"
_SIZE = re.compile(rf"(?=.{{1,40}}$)({_NUMBER}) ?(?:([kmgt])(i)?)?b?")


def checked_bytes(value: Any, setting: str) -> int:
    """From a count of bytes, or from text such as "512MB" or "1.5GiB"."""
    found = _SIZE.fullmatch(str(value).strip().lower())
    if found:
        number, prefix, binary = found.groups("")
        unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        count = int(Fraction(number.replace(",", "")) * unit)
    if not found or count < 1:
        raise DataError(
            f"{setting} is {value!r}. Give a size such as '512MB', or a count of bytes."
        )
    return count
