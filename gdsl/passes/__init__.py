"""Pure functions from IR to IR, and from IR to a kernel plan."""
