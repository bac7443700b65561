"""A thread for each vertex: a lane group of one, which needs no shuffles and coalesces nothing."""

import functools

from gdsl.codegen.cuda.mappings import warp
from gdsl.codegen.cuda.mappings.schedule import Mapping

MAPPING = Mapping(functools.partial(warp.print_kernel, most_lanes=1), warp.plan)
