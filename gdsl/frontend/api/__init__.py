"""The decorators `vertex`, `edge`, `jit` and `grad`, and the path of a call to one."""
