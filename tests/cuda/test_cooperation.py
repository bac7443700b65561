"""Shuffles, warp barriers, atomics, and threads that part and meet again."""

import numpy as np
import pytest

from gdsl.runtime.cuda import KernelFault


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_shuffles_stay_inside_their_groups(driver, ptx_of, launch, dtype):
    text = """
    def kernel(width: int32, x: pointer(T), y: pointer(T)):
        i = gpu.global_id()
        mask, value = gpu.group_mask(width), gpu.load(x, i)
        gpu.store(y, i, gpu.shuffle(mask, value, i * 3, width))
        gpu.store(y, 64 + i, gpu.shuffle_xor(mask, value, 1, width))
    """
    x, i = np.random.default_rng(0).uniform(-1e15, 1e15, 64).astype(dtype), np.arange(64)
    for width in (2, 8, 32):
        _, y = launch(driver, ptx_of(text, dtype), 1, 64, np.int32(width), x, np.zeros(128, dtype))
        lane = i % width
        sources = [i - lane + i * 3 % width, i ^ 1]
        np.testing.assert_array_equal(y, x[np.concatenate(sources)])


def test_threads_meet_again_after_uneven_loops(driver, ptx_of, launch):
    text = """
    @cuda.jit(device=True, inline="always")
    def collatz_steps(n):
        steps = 0
        while n != 1:
            steps += 1
            if n & 1:
                n = 3 * n + 1
                continue
            n >>= 1
            if steps > 40:
                break
        return steps

    def kernel(n: int64, y: pointer(int64)):
        i, total = gpu.global_id(), 0
        if i >= n:
            return
        for round in range(n & 7):
            steps = collatz_steps(i + 1 + round)
            gpu.sync_block()
            total += gpu.shuffle_xor(FULL_MASK, steps, 1, 32)
        y[i] = total
    """

    def steps(n, done=0):
        if n == 1 or (n % 2 == 0 and done >= 40):
            return done + (n != 1)
        return steps(3 * n + 1 if n % 2 else n // 2, done + 1)

    (y,) = launch(driver, ptx_of(text), 3, 48, 100, np.zeros(100, np.int64))
    assert y.tolist() == [sum(steps((i ^ 1) + 1 + k) for k in range(4)) for i in range(100)]


EXCHANGE = """
def kernel(partner: int32, y: pointer(int32)):
    thread = gpu.thread_id()
    first, second = gpu.shared_array(64, int32), gpu.shared_array(64, int32)
    first[thread], second[thread] = thread, 100 * thread
    gpu.sync_warp(gpu.group_mask(8))
    y[thread] = first[thread ^ partner] + second[thread ^ partner]
"""


def test_a_warp_barrier_orders_its_lanes(driver, ptx_of, launch):
    (y,) = launch(driver, ptx_of(EXCHANGE), 1, 64, np.int32(5), np.zeros(64, np.int32))
    np.testing.assert_array_equal(y, 101 * (np.arange(64) ^ 5))


@pytest.mark.parametrize("partner", [8, 32])
def test_a_warp_barrier_orders_no_other_thread(emulator, ptx_of, launch, partner):
    with pytest.raises(KernelFault, match=f"thread 0 .* reads shared .* thread {partner} "):
        launch(emulator, ptx_of(EXCHANGE), 1, 64, np.int32(partner), np.zeros(64, np.int32))


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_integer_atomics(driver, ptx_of, launch, dtype):
    text = """
    def kernel(keys: pointer(int32), x: pointer(T), table: pointer(T), seen: pointer(T)):
        i = gpu.global_id()
        key, value = gpu.load(keys, i), gpu.load(x, i)
        seen[i] = gpu.atomic_add(table, key, 1)
        seen[128 + i] = gpu.atomic_min(table, 5 + key, value)
        gpu.atomic_max(table, 10 + key, value)
        guess = T(0)
        while True:
            found = gpu.atomic_cas(table, 15 + key, guess, guess + value)
            if found == guess:
                break
            guess = found
    """
    random = np.random.default_rng(0)
    keys, x = (
        random.integers(5, size=128, dtype="int32"),
        random.integers(-99, 99, 128).astype(dtype),
    )
    limits = np.iinfo(dtype)
    table = np.array([0, limits.max, limits.min, 0], dtype).repeat(5).reshape(4, 5)
    *_, table, seen = launch(
        driver, ptx_of(text, dtype), 2, 64, keys, x, table, np.zeros(256, dtype)
    )
    for key in range(5):
        mine, (tickets, minima) = x[keys == key], seen.reshape(2, -1)[:, keys == key]
        assert list(table[:, key]) == [len(mine), mine.min(), mine.max(), mine.sum()]
        assert sorted(tickets) == list(range(len(mine)))
        assert (minima == limits.max).sum() == 1


SCATTER = """
def kernel(keys: pointer(int32), y: pointer(T)):
    gpu.atomic_add(y, gpu.load(keys, gpu.global_id()), 0.5)
"""
KEYS = np.random.default_rng(0).integers(9, size=128, dtype="int32")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_atomics(driver, ptx_of, launch, dtype):
    _, y = launch(driver, ptx_of(SCATTER, dtype), 4, 32, KEYS, np.ones(9, dtype))
    np.testing.assert_array_equal(y, 1 + np.bincount(KEYS) / 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y[gpu.thread_id() & 7] = 0", "Race"),
        ("keys[gpu.global_id()] = y[0]", "Race"),
        ("y[9] = 0", "Out of bounds"),
    ],
)
def test_atomics_do_not_excuse_plain_accesses(emulator, ptx_of, launch, line, message):
    with pytest.raises(KernelFault, match=message):
        launch(emulator, ptx_of(f"{SCATTER}    {line}"), 4, 32, KEYS, np.ones(9, np.float32))


def test_one_load_may_reach_several_arrays(driver, ptx_of, launch):
    text = """
    def kernel(a: pointer(T), b: pointer(T), y: pointer(T)):
        i = gpu.global_id()
        y[i] = gpu.where(i & 1 == 0, a, b)[i >> 1]
    """
    a = np.arange(16, dtype=np.float32)
    *_, y = launch(driver, ptx_of(text), 1, 32, a, -a, np.zeros(32, np.float32))
    np.testing.assert_array_equal(y, np.column_stack((a, -a)).ravel())
