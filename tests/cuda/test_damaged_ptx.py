"""The emulator's parser reads damaged PTX, or refuses it as a fault of the kernel."""

import os
import random
import re

from gdsl.runtime.cuda.emulator.faults import KernelFault
from gdsl.runtime.cuda.emulator.launch import Executable

SOURCE = """
def kernel(n: int64, x: pointer(T), y: pointer(T)):
    for i in range(gpu.thread_id(), n):
        if x[i] > 0:
            y[i] = gpu.exp(x[i]) + gpu.erfc(x[i])
"""


def test_damaged_ptx_is_read_or_refused(ptx_of):
    tokens, rng, refused = re.findall(r"\w+|\W", ptx_of(SOURCE)), random.Random(0), 0
    cases = 5000 if os.environ.get("GDSL_TEST_FULL") else 200
    for _ in range(cases):
        damaged, at = list(tokens), rng.randrange(len(tokens))
        damaged[at : at + rng.choice([0, 1, 1, 3, 50])] = rng.choices(tokens, k=rng.randrange(2))
        try:
            Executable("".join(damaged), "kernel")
        except KernelFault:
            refused += 1
    assert 0 < refused < cases
