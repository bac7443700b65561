"""Fuses the kernels that end a step, such as an optimiser's updates, into one launch."""

from __future__ import annotations

from gdsl.ir import rows
from gdsl.passes.kernels import Kernel, Plan, cone

_MOST_NODES = 1200  # keeps compile times short
_MOST_BUFFERS = 400  # a CUDA kernel takes 4 KB of arguments


def with_joint_updates(plan: Plan) -> Plan:
    """Kernels on globals that fold nothing, and that nothing waits for, run together at the end."""
    read = {node for kernel in plan.kernels for node in kernel.reads}
    others, joint, nodes = [], [Kernel(None)], 0
    for kernel in plan.kernels:
        is_last = kernel.kind == "global" and read.isdisjoint(kernel.writes)
        work = cone(kernel.on_rows, kernel.reads.__contains__).nodes if is_last else []
        if not is_last or any(isinstance(node.op, rows.Fold) for node in work):
            others.append(kernel)
            continue
        buffers = sum(len(k.reads) + len(k.writes) for k in (kernel, joint[-1]))
        if nodes + len(work) > _MOST_NODES or buffers > _MOST_BUFFERS:
            joint.append(Kernel(None))
            nodes = 0
        joint[-1].on_rows += kernel.on_rows
        joint[-1].reads |= kernel.reads
        joint[-1].writes += kernel.writes
        nodes += len(work)
    return Plan([*others, *(kernel for kernel in joint if kernel.on_rows)], plan.outputs)
