"""Counts of bytes, as people write them."""

from __future__ import annotations

import re
from typing import Any

from gdsl.errors import DataError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?) ?(?:([kmgt])(i)?)?b?")


def checked_bytes(value: Any, setting: str) -> int:
    """From a count of bytes, or from text such as "512MB" or "1.5GiB"."""
    found = _SIZE.fullmatch(str(value).strip().lower().replace(",", ""))
    if found:
        number, prefix, binary = found.groups("")
        count = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if not found or count < 1:
        raise DataError(
            f"{setting} is {value!r}. Give a size such as '512MB', or a count of bytes."
        )
    return count
