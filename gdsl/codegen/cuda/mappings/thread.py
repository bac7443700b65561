"""A thread for each vertex: a lane group of one, which needs no shuffles and coalesces nothing."""

import functools

from gdsl.codegen.cuda.mappings import warp

MAPPING = warp.MAPPING._replace(print=functools.partial(warp.print_kernel, most_lanes=1))
