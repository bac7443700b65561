"""What lies beyond the limits of docs/limits.md is refused before it is allocated."""

import pytest

import gdsl
from gdsl.native.sizes import checked_bytes


@pytest.mark.parametrize(
    "text, count",
    [("512MB", 512e6), ("1.5 GiB", 3 * 2**29), ("1,000,000", 1e6), ("4.1MB", 4_100_000), (7, 7)],
)
def test_a_size_is_read_exactly(text, count):
    assert checked_bytes(text, "It") == count


@pytest.mark.parametrize(
    "text", ["1,5GB", "1,500GB", "1,2,3", "0", "-1", "1e9", "inf", "GB", "1." + "0" * 5000, True]
)
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(gdsl.Error, match="Give a size"):
        checked_bytes(text, "It")
