"""From a Python function to a program: decorators, tracing, state, `jit`, `grad` and `explain`."""
