"""Sparse row sums under three mappings of rows to threads: right, and then with bugs planted."""

import numpy as np
import pytest
import scipy.sparse

from gdsl.codegen.cuda import toolchain
from gdsl.runtime.cuda import KernelFault

WIDTH = 4
HEADER = """
def kernel(
    rows: int64, start: pointer(int64), column: pointer(int32), x: pointer(T), y: pointer(T)
):
"""

THREAD = """
    row = gpu.global_id()
    if row < rows:
        total = cuda.local.array(4, T)
        for k in range(4):
            total[k] = T(0)
        for slot in range(gpu.load(start, row), gpu.load(start, row + 1)):
            source = gpu.load(column, slot)
            for k in range(4):
                total[k] += gpu.load(x, source * 4 + k)
        gpu.store4(y, row * 4, total[0], total[1], total[2], total[3])
"""

GROUP = """
    row, lane = gpu.global_id() >> 3, gpu.thread_id() & 7
    if row < rows:
        a = b = c = d = T(0)
        for slot in range(gpu.load(start, row) + lane, gpu.load(start, row + 1), 8):
            p, q, r, s = gpu.load4(x, gpu.load(column, slot) * 4)
            a, b, c, d = a + p, b + q, c + r, d + s
        mask = gpu.group_mask(8)
        for distance in (4, 2, 1):
            a += gpu.shuffle_xor(mask, a, distance, 8)
            b += gpu.shuffle_xor(mask, b, distance, 8)
            c += gpu.shuffle_xor(mask, c, distance, 8)
            d += gpu.shuffle_xor(mask, d, distance, 8)
        if lane == 0:
            gpu.store2(y, row * 4, a, b)
            gpu.store2(y, row * 4 + 2, c, d)
"""

BLOCK = """
    row, thread = gpu.global_id() >> 6, gpu.thread_id()
    partial = gpu.shared_array(64, T)
    for k in range(4):
        total = T(0)
        for slot in range(gpu.load(start, row) + thread, gpu.load(start, row + 1), 64):
            total += gpu.load(x, gpu.load(column, slot) * 4 + k)
        partial[thread] = total
        gpu.sync_block()  # written
        if thread < 32:
            total += partial[thread + 32]
            for distance in (16, 8, 4, 2, 1):
                total += gpu.shuffle_xor(FULL_MASK, total, distance, 32)
            if thread == 0:
                gpu.store(y, row * 4 + k, total)
        gpu.sync_block()  # read
"""

MAPPINGS = {"thread": (THREAD, 1), "group": (GROUP, 8), "block": (BLOCK, 64)}


def matrix_with(degrees):
    start = np.concatenate(([0], np.cumsum(degrees)))
    column = np.random.default_rng(0).integers(len(degrees), size=start[-1])
    return scipy.sparse.csr_array((np.ones(start[-1]), column, start), (len(degrees),) * 2)


SKEWED = matrix_with([0, 300, *np.random.default_rng(1).integers(12, size=128), 0])


def row_sums(launch, driver, ptx, threads_per_row, matrix=SKEWED, dtype="float32"):
    rows = matrix.shape[0]
    x = np.random.default_rng(2).integers(-99, 99, (rows, WIDTH)).astype(dtype) / 8
    structure = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
    blocks = -(-rows * threads_per_row // 64)
    *_, y = launch(driver, ptx, blocks, 64, rows, *structure, x, np.full_like(x, np.nan))
    np.testing.assert_array_equal(y, matrix @ x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_row_sums_match_scipy(driver, ptx_of, launch, mapping, dtype):
    body, threads_per_row = MAPPINGS[mapping]
    row_sums(launch, driver, ptx_of(HEADER + body, dtype), threads_per_row, dtype=dtype)


def test_a_grid_too_large_to_run_at_once(emulator, ptx_of, launch):
    matrix = matrix_with(np.random.default_rng(3).integers(5, size=2500))
    row_sums(launch, emulator, ptx_of(HEADER + BLOCK), 64, matrix)


def test_a_hub_costs_only_its_own_edges(emulator, ptx_of, launch):
    ptx = ptx_of(HEADER + THREAD)
    row_sums(launch, emulator, ptx, 1, matrix_with([1] * 2000))
    without_hub = emulator.instructions
    row_sums(launch, emulator, ptx, 1, matrix_with([500] + [1] * 1999))
    assert without_hub < emulator.instructions - without_hub < 1.5 * without_hub


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_float32_kernels_are_lean(ptx_of, mapping, capability):
    ptx = ptx_of(HEADER + MAPPINGS[mapping][0])
    assert ".f64" not in ptx
    assert ("ld.global.nc.v4.f32" if mapping == "group" else "ld.global.nc.f32") in ptx
    report = toolchain.assemble(ptx, capability)
    assert 8 <= report.registers <= 64
    assert report.spill_bytes == report.stack_bytes == 0
    assert (report.shared_bytes >= 256) == (mapping == "block")


BUGS = {
    "missing barrier": ("block", "gpu.sync_block()  # written", "", "Race: .* reads shared"),
    "missing second barrier": ("block", "gpu.sync_block()  # read", "", "Race: .* writes shared"),
    "divergent barrier": ("block", "gpu.sync_block()  # read", "    gpu.sync_block()", "Divergent"),
    "shared overrun": ("block", "thread + 32", "thread + 33", "offset 256 of a shared array"),
    "unwritten shared": ("block", "partial[thread] =", "partial[0] = partial[1] +", "Unwritten"),
    "one row too many": (
        "thread",
        "row < rows",
        "row <= rows",
        "Out of bounds: thread 3 of block 2",
    ),
    "one row too early": ("thread", "(start, row)", "(start, row - 1)", "offset -8 of a global"),
    "local overrun": ("thread", "total[k] +=", "total[slot & 7] +=", "of a local array"),
    "misaligned vector": ("group", "slot) * 4", "slot) * 3", "Misaligned"),
    "mask of another group": ("group", "gpu.group_mask(8)", "0xFF", "Wrong mask .* not in it"),
    "mask too narrow": ("group", "group_mask(8)", "group_mask(4)", "Wrong mask .* reads lane"),
    "mask of absent lanes": (
        "group",
        "a + p,",
        "a + gpu.shuffle(FULL_MASK, p, lane, 8),",
        "Wrong mask .* waits for lanes",
    ),
    "every lane stores": ("group", "lane == 0", "lane < 2", "Race: .* writes global"),
    "two blocks store": ("block", "y, row * 4", "y, (row >> 1) * 4", "Race: .* writes global"),
    "in place": ("thread", "store4(y", "store4(x", "Race: .* global"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bugs_are_caught(emulator, ptx_of, launch, bug):
    mapping, right, wrong, message = BUGS[bug]
    body, threads_per_row = MAPPINGS[mapping]
    assert body.count(right) == 1
    ptx = ptx_of(HEADER + body.replace(right, wrong))
    with pytest.raises(KernelFault, match=message) as caught:
        row_sums(launch, emulator, ptx, threads_per_row)
    _, where, quoted = str(caught.value).splitlines()
    assert ptx.splitlines()[int(where.split()[-1]) - 1].split() == quoted.split()
