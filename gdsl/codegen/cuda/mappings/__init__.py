"""The ways to share a graph's edges among workers. Each prints a kernel, and plans its launches."""

from gdsl.codegen.cuda.mappings import auto, block, merge_path, thread, warp
from gdsl.codegen.cuda.mappings.schedule import Mapping

MAPPINGS: dict[str, Mapping] = {
    "auto": auto.MAPPING,
    "thread": thread.MAPPING,
    "warp": warp.MAPPING,
    "block": block.MAPPING,
    "merge_path": merge_path.MAPPING,
}
