"""Reading data sets and weights."""
