"""The driver interface, and the emulator's checks that need no compiler."""

import itertools
import sys
from types import SimpleNamespace

import gpus
import numpy as np
import pytest

from gdsl.errors import DeviceError
from gdsl.runtime.cuda import CupyDriver, EmulatedDriver, KernelFault
from gdsl.runtime.cuda.driver import Commands, Launch, Product, Zero

DOUBLE = """\
.version 8.0
.target sm_80
.address_size 64
.visible .entry double(.param .u64 x)
.maxntid 64, 1, 1
{
    .reg .pred %p;
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [x];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    ld.global.u32 %r1, [%rd1];
    setp.eq.u32 %p, %r0, 1;
    @!%p add.u32 %r1, %r1, %r1;
    st.global.u32 [%rd1], %r1;
    ret;
}
"""

on_every_driver = pytest.mark.parametrize(
    "driver", ["cuda-emulated", "fake", gpus.GPU], indirect=True
)


def upload(driver, array):
    address = driver.allocate(array.nbytes)
    driver.copy_in(address, array)
    return address


@on_every_driver
def test_copies_and_zeros(driver):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    source, large = upload(driver, x.T), np.arange(100_000)
    driver.run_once(Zero(0), [source + 4, 8])
    found = np.empty(5, "f4"), np.empty_like(large), np.empty((), "f4")
    driver.copy_all_out(list(zip(found, (source, upload(driver, large), source + 44))))
    np.testing.assert_equal(found, ([0, 0, 0, 1, 5], large, 11))
    assert driver.copy_out(driver.allocate(0), (0, 4), "float32").shape == (0, 4)
    driver.free(source)
    with pytest.raises(DeviceError, match="Cannot free"):
        driver.free(source)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@on_every_driver
def test_dense_products(driver, dtype):
    random = np.random.default_rng(0)
    for (m, k, n), *flags in itertools.product(
        [(3, 5, 2), (1, 4, 1), (4, 1, 3)], *[(False, True)] * 3
    ):
        a, b, c = (random.integers(9, size=s).astype(dtype) for s in ((m, k), (k, n), (m, n)))
        left, right = (upload(driver, x.T if flip else x) for x, flip in zip((a, b), flags))
        out = upload(driver, c)
        driver.run_once(
            Product(*flags[:2], np.dtype(dtype), flags[2], 0), [out, left, right, m, k, n]
        )
        np.testing.assert_array_equal(driver.copy_out(out, (m, n), dtype), a @ b + c * flags[2])


@on_every_driver
def test_launches_are_checked(driver):
    kernel, x = driver.load(DOUBLE), upload(driver, np.array([1, 2, 3], np.uint32))
    driver.launch(kernel, 0, 3, [x])
    driver.launch(kernel, 1, 3, [x])
    assert driver.copy_out(x, 3, "uint32").tolist() == [2, 2, 6]
    with pytest.raises(DeviceError, match="1 to 64 threads"):
        driver.launch(kernel, 1, 65, [x])
    with pytest.raises(DeviceError, match=r"\(8,\) bytes, but was given \(4,\)"):
        driver.launch(kernel, 1, 3, [np.int32(0)])


@on_every_driver
def test_commands_that_are_repeated_follow_their_words(driver):
    kernel, start = driver.load(DOUBLE), np.ones(1, np.uint32)
    first, second = upload(driver, start), upload(driver, start)
    commands = Commands([Launch(kernel, 1, 1, i) for i in range(3)], np.zeros(3, np.int64))
    for words in [[first] * 3] * 3 + [[first, second, second], [first] * 3] * 3:
        commands.words[:] = words
        with driver.turn():
            driver.run(commands)
    assert [driver.copy_out(x, (), "uint32") for x in (first, second)] == [2**21, 2**6]


@on_every_driver
def test_running_out_of_memory_says_how_much_was_needed(driver):
    with pytest.raises(DeviceError, match="1,000,000,000,000,000 bytes were needed"):
        driver.allocate(10**15)


def test_the_emulator_tracks_and_limits_memory():
    driver = EmulatedDriver(limit=1000)
    driver.free(driver.allocate(700))
    driver.allocate(400)
    assert (driver.used_bytes, driver.peak_bytes, driver.free_bytes()) == (400, 700, 600)
    with pytest.raises(DeviceError, match="601 bytes were needed, and 600 are free"):
        driver.allocate(601)


@pytest.mark.parametrize("opcode", ["vadd.u32", "add.sat.s32", "add.odd.f32"])
def test_an_unknown_instruction_is_refused(emulator, opcode):
    with pytest.raises(KernelFault, match=rf"Unknown instruction `{opcode}`.\n.*line 15\n"):
        emulator.load(DOUBLE.replace("add.u32", opcode))


def test_unwritten_and_freed_memory_cannot_be_read(emulator):
    kernel, x = emulator.load(DOUBLE), emulator.allocate(12)
    emulator.copy_in(x, np.ones(2, np.uint32))
    with pytest.raises(KernelFault, match="Unwritten memory: thread 2 of block 0 reads offset 8"):
        emulator.launch(kernel, 1, 3, [x])
    with pytest.raises(DeviceError, match="Unwritten memory: offset 8"):
        emulator.copy_out(x, 3, "uint32")
    with pytest.raises(DeviceError, match="Out of bounds"):
        emulator.copy_in(x, np.ones(4, np.uint32))
    with pytest.raises(DeviceError, match="overlaps"):
        emulator.run_once(Product(False, False, np.dtype("f4"), False, 0), [x, x, x + 4, 1, 1, 1])
    emulator.free(x)
    with pytest.raises(KernelFault, match="no live global array"):
        emulator.launch(kernel, 1, 3, [x])


def test_the_parts_of_an_arena_share_its_bytes_but_are_checked_apart(emulator):
    arena, offsets, sizes = emulator.allocate(64), np.array([0, 0, 16]), np.array([8, 8, 4])
    first, second, third = emulator.carve(arena, offsets, sizes).tolist()
    emulator.copy_in(first, np.ones(2, np.uint32))
    with pytest.raises(DeviceError, match="Unwritten memory"):
        emulator.copy_out(second, 2, "uint32")
    emulator.copy_in(second, np.zeros(1, np.uint32))
    assert emulator.copy_out(first, 2, "uint32").tolist() == [0, 1]
    with pytest.raises(DeviceError, match="Out of bounds"):
        emulator.copy_in(third, np.ones(2, np.uint32))


def test_the_read_only_cache_must_not_follow_a_write(emulator):
    kernel = emulator.load(DOUBLE.replace("ret;", "ld.global.nc.u32 %r1, [%rd1];"))
    with pytest.raises(KernelFault, match="Stale read"):
        emulator.launch(kernel, 1, 3, [upload(emulator, np.ones(3, np.uint32))])


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, r"gdsl\[cuda\]"),
        (0, "driver, and none is installed"),
        (12040, "is for CUDA 12.4"),
        (13000, "driver but no GPU"),
    ],
)
def test_a_missing_part_is_named(monkeypatch, version, message):
    def count_devices():
        raise RuntimeError("cudaErrorNoDevice")

    runtime = SimpleNamespace(
        driverGetVersion=lambda: version,
        getDeviceCount=count_devices,
        CUDARuntimeError=RuntimeError,
    )
    cupy = None if version is None else SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(DeviceError, match=message):
        CupyDriver()


@on_every_driver
def test_part_of_an_argument_can_be_loaded(driver):
    ptx = DOUBLE.replace("ld.global.u32 %r1, [%rd1]", "ld.param.u32 %r1, [x+4]")
    x = driver.allocate(8)
    driver.launch(driver.load(ptx), 1, 2, [x])
    assert driver.copy_out(x + 4, 1, "uint32")[0] == x >> 32
