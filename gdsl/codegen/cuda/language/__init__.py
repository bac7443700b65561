"""What generated CUDA kernels are written in. The IR's ops have the IR's names.

Numba widens `int32 + int32` to int64, and `float32 * 0.5` or `float32 / int32` to float64. Every
function here keeps the type of its first value (or of its pointer) and converts the others to it.

    import gdsl.codegen.cuda.language as gpu

    def halve(count: gpu.int32, x: gpu.pointer(gpu.float32), y: gpu.pointer(gpu.float32)):
        i = gpu.global_id()
        if i < count:
            gpu.store(y, i, gpu.load(x, i) * gpu.float32(0.5))
"""

from math import inf, nan  # noqa: F401

from gdsl.codegen.cuda.language.arithmetic import *  # noqa: F403
from gdsl.codegen.cuda.language.atomics import *  # noqa: F403
from gdsl.codegen.cuda.language.compiler import *  # noqa: F403
from gdsl.codegen.cuda.language.memory import *  # noqa: F403
from gdsl.codegen.cuda.language.ops import *  # noqa: F403
from gdsl.codegen.cuda.language.threads import *  # noqa: F403
