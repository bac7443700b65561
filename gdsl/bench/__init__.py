"""The benchmarks behind `gdsl bench`. Nothing here is public."""
