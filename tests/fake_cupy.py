"""What gdsl uses of CuPy 14, with its signatures and type checks, over the emulator.

Work is done at once, but each stream has a vector clock. So two uses of one block that a GPU need
not have run in order are an error, as is a host's read of a copy that nothing has waited for. As in
CuPy, the pool hands a freed block straight to the next request from the stream that allocated it.
"""

import collections
import ctypes
import functools
import math
import weakref
from types import SimpleNamespace

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.runtime.cuda import EmulatedDriver
from gdsl.runtime.cuda.driver import Launch, OutOfMemory, Product, Zero
from gdsl.runtime.cuda.emulator.memory import window_of


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


def _typed(kind, *values):
    assert all(isinstance(value, kind) for value in values), f"{values} are not all {kind}"


class Machine:
    """Two GPUs that share one memory. `cupy` stands for the module, `cublas` for the C library."""

    def __init__(self, capability="80"):
        self.memory, self.device, self.ptx_of = EmulatedDriver(), 0, {}
        self.streams, self.host_clock, self.uses = {}, collections.Counter(), {}
        self.unread, self.copied_in, self.copied_out = [], [], []
        self.free_blocks, self.used_bytes = collections.defaultdict(list), 0
        self.capability, self.most_rows = capability, 2**31 - 1
        self.Stream = type("Stream", (_Stream,), {"machine": self})
        self.Stream.null = self.Stream()
        self.stream, self.entered = self.Stream.null, [self.Stream.null]
        self.events, self.functions = {}, {}
        self.calls = collections.Counter()
        self.ndarray = type("ndarray", (_Array,), {"machine": self})
        runtime = SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            memcpyHostToDevice=1,
            memcpyDefault=4,
            hostAllocPortable=1,
            driverGetVersion=lambda: 13000,
            getDeviceCount=lambda: 2,
            getDevice=lambda: self.device,
            getDeviceProperties=lambda device: {"name": b"a fake GPU"},
            setDevice=lambda device: setattr(self, "device", device),
            streamIsCapturing=lambda stream: self.streams[stream].is_capturing,
            streamSynchronize=lambda stream: self.streams[stream].synchronize(),
            streamWaitEvent=lambda s, event: self.streams[s].wait_event(self.events[event]),
            eventRecord=lambda event, stream: self.streams[stream].record(self.events[event]),
            memGetInfo=lambda: (self.memory.free_bytes(), self.memory.limit),
            memcpyAsync=self.memcpy,
            memsetAsync=self.memset,
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            driver=SimpleNamespace(launchKernel=self.launch),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
            function=SimpleNamespace(Module=lambda: _Module(self)),
            Device=lambda device=None: _Device(self, device),
            Stream=self.Stream,
            Event=lambda block=False, disable_timing=False, interprocess=False: _Event(self),
            get_current_stream=lambda device_id=-1: self.stream,
            UnownedMemory=_Memory,
            MemoryPointer=_Pointer,
            PinnedMemory=self.pin,
            PinnedMemoryPointer=lambda mem, offset: mem[offset:],
        )
        pool = SimpleNamespace(
            malloc=self.malloc,
            free_bytes=lambda: self.memory.used_bytes - self.used_bytes,
            used_bytes=lambda: self.used_bytes,
            get_limit=lambda: 0,
        )
        self.cublas = SimpleNamespace(
            cublasCreate_v2=lambda handle: 0,
            cublasSetStream_v2=lambda handle, stream: setattr(self.cublas, "stream", stream),
            cublasSgemm_v2=functools.partial(self.gemm, np.dtype("f4")),
            cublasDgemm_v2=functools.partial(self.gemm, np.dtype("f8")),
        )
        self.cupy = SimpleNamespace(
            __version__="14",
            cuda=cuda,
            ndarray=self.ndarray,
            asarray=self.asarray,
            get_default_memory_pool=lambda: pool,
        )

    def assemble(self, ptx, capability):
        """In the assembler's place, since the emulator needs the PTX back."""
        assert "{}{}".format(*capability) == self.capability
        cubin = b"\x7fELF%d" % len(self.ptx_of)
        self.ptx_of[cubin] = ptx
        return toolchain.Assembled(cubin, 0, 0, 0, 0)

    def use(self, *addresses, stream=None):
        stream = stream or self.stream
        stream.clock |= self.host_clock
        stream.clock[stream.ptr] += 1
        for block in {window_of(x) for x in addresses if self.is_on_device(x)}:
            other, time = self.uses.get(block, (stream.ptr, 0))
            assert stream.clock[other] >= time, f"stream {stream.ptr} races with stream {other}"
            self.uses[block] = stream.ptr, stream.clock[stream.ptr]

    def wait(self, clock):
        """Only now does the host see what was copied to it."""
        self.calls["wait"] += 1
        self.host_clock |= clock
        pending, self.unread = self.unread, []
        for stream, time, target, data in pending:
            if self.host_clock[stream] >= time:
                ctypes.memmove(target, data, len(data))
            else:
                self.unread.append((stream, time, target, data))

    def is_on_device(self, address):
        return window_of(address) in self.memory._allocations

    def malloc(self, size):
        _typed(int, size)
        self.calls["allocation"] += 1
        if not size:
            return _Pointer(_Memory(0, 0, None, self.device), 0)
        spare = self.free_blocks[self.stream.ptr, size]
        if not spare and size > self.memory.free_bytes():
            for blocks in self.free_blocks.values():
                while blocks:
                    self.memory.free(blocks.pop())
        try:
            address = spare.pop() if spare else self.memory.allocate(size)
        except OutOfMemory:
            raise OutOfMemoryError(size) from None
        memory = _Memory(address, size, None, self.device)
        self.used_bytes += size
        weakref.finalize(memory, self._release, spare, address, size)
        return _Pointer(memory, 0)

    def _release(self, spare, address, size):
        self.used_bytes -= size
        spare.append(address)

    def pin(self, size, flags=0):
        assert size > 0
        return memoryview(bytearray(size))

    def memcpy(self, dst, src, size, kind, stream):
        _typed(int, dst, src, size, kind, stream)
        assert kind == 4 or (kind == 1 and self.is_on_device(dst) and not self.is_on_device(src))
        self.use(dst, src, stream=self.streams[stream])
        if self.is_on_device(src):
            data = self.memory.copy_out(src, size, np.uint8).tobytes()
        else:
            data = ctypes.string_at(src, size)
            self.copied_in.append(size)
            self.calls["upload"] += 1
        if self.is_on_device(dst):
            self.memory.copy_in(dst, np.frombuffer(data, np.uint8))
        else:
            self.unread.append((stream, self.streams[stream].clock[stream], dst, data))
            self.copied_out.append(size)

    def give(self, stream, kind, addresses, item, words):
        self.calls[kind] += 1
        self.use(*addresses, stream=self.streams[stream])
        self.memory.run_once(item, words)

    def memset(self, ptr, value, size, stream):
        _typed(int, ptr, value, size, stream)
        assert value == 0
        self.give(stream, "launch", [ptr], Zero(0), [ptr, size])

    def launch(self, f, blocks, gy, gz, threads, by, bz, shared, stream, arguments, extra):
        _typed(int, f, blocks, threads, stream, arguments)
        assert (gy, gz, by, bz, shared, extra) == (1, 1, 1, 1, 0, 0)
        kernel, device = self.functions[f]
        assert self.device == device, "a module belongs to one device's context"
        places = (ctypes.c_int64 * len(kernel.parameter_bytes)).from_address(arguments)
        words = [ctypes.c_int64.from_address(place).value for place in places]
        self.give(stream, "launch", words, Launch(kernel, blocks, threads, 0), words)

    def gemm(self, dtype, handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        """Column-major, so that C's transpose is B's times A's."""
        _typed(int, m, n, k, a, b, c)
        assert min(m, n, k) > 0 and max(m, n, k) <= self.most_rows
        assert (lda, ldb, ldc) == (k if ta else m, n if tb else k, m)
        alpha, beta = (
            np.frombuffer(ctypes.string_at(x, dtype.itemsize), dtype) for x in (alpha, beta)
        )
        assert alpha == 1 and beta in (0, 1)
        product = Product(tb, ta, dtype, bool(beta), 0)
        self.give(self.cublas.stream, "product", [a, b, c], product, [c, b, a, n, k, m])

    def asarray(self, a, dtype=None, order=None, *, blocking=False):
        if isinstance(a, self.ndarray):
            return a
        if not hasattr(a, "__cuda_array_interface__"):
            a = np.asarray(a, dtype)
            return self.ndarray(a.shape, a.dtype).write(a)
        known = a.__cuda_array_interface__
        _typed(tuple, known["shape"])
        assert known.get("stream") != 0, "the interface forbids it"
        if known.get("stream"):
            self.streams[known["stream"] if known["stream"] > 2 else 0].synchronize()
        memory = _Memory(known["data"][0], 0, a, self.device)
        return self.ndarray(known["shape"], known["typestr"], _Pointer(memory, 0))


class _Device:
    def __init__(self, machine, device):
        self.machine, self.id = machine, machine.device if device is None else device
        self.compute_capability = machine.capability

    def __enter__(self):
        self._before, self.machine.device = self.machine.device, self.id

    def __exit__(self, *args):
        self.machine.device = self._before


class _Event:
    def __init__(self, machine):
        self.machine, self.clock, self.ptr = machine, collections.Counter(), len(machine.events) + 1
        machine.events[self.ptr] = self

    def synchronize(self):
        self.machine.wait(self.clock)


class _Stream:
    """None takes turns with the default stream, which is the worst case."""

    is_capturing = False

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr, self.clock = 16 * len(self.machine.streams), collections.Counter()
        self.machine.streams[self.ptr] = self

    def __enter__(self):
        self.machine.entered.append(self)
        return self.use()

    def __exit__(self, *args):
        """As in CuPy, this goes back to the enclosing block's, whatever `use` has chosen."""
        self.machine.entered.pop()
        self.machine.entered[-1].use()

    def use(self):
        self.machine.stream = self
        return self

    def synchronize(self):
        self.machine.wait(self.clock)

    def record(self, event=None):
        event = event or _Event(self.machine)
        event.clock = self.clock.copy()
        return event

    def wait_event(self, event):
        self.clock |= event.clock


class _Memory:
    def __init__(self, ptr, size, owner, device_id=-1):
        _typed(int, ptr, size, device_id)
        self.ptr, self.owner, self.device_id = ptr, owner, device_id


class _Pointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class _Module:
    def __init__(self, machine):
        self.machine = machine

    def load(self, cubin):
        _typed(bytes, cubin)
        self._kernel = self.machine.memory.load(self.machine.ptx_of[cubin])
        self._device = self.machine.device

    def get_function(self, name):
        assert name == self._kernel.name
        number = len(self.machine.functions) + 1
        self.machine.functions[number] = self._kernel, self._device
        return SimpleNamespace(ptr=number)


class _Array:
    """Contiguous, but a slice of its rows need not be aligned."""

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self.size, self.flags = math.prod(shape), SimpleNamespace(c_contiguous=True)
        self.data = memptr or self.machine.malloc(self.size * self.dtype.itemsize)
        self.device = _Device(self.machine, self.data.mem.device_id)

    @property
    def __cuda_array_interface__(self):
        data = self.data.ptr if self.size else 0, False
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def read(self):
        self.machine.use(self.data.ptr)
        return self.machine.memory.copy_out(self.data.ptr, self.shape, self.dtype)

    def write(self, values):
        self.machine.use(self.data.ptr)
        self.machine.memory.copy_in(self.data.ptr, np.full(self.shape, values, self.dtype))
        return self

    def fill(self, value):
        self.write(value)

    def get(self, stream=None, order="C", out=None, blocking=True):
        values = self.read()
        self.machine.stream.synchronize()
        return values

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        assert self.machine.device == self.device.id, "the array is not on the current device"
        return type(self)(self.shape, dtype).write(self.read())

    def copy(self, order="C"):
        return self.astype(self.dtype)

    def reshape(self, *shape):
        return type(self)(np.empty(self.shape, bool).reshape(*shape).shape, self.dtype, self.data)

    def __getitem__(self, key):
        if key == ():
            return self
        skipped = key.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        shape = self.shape[0] - key.start, *self.shape[1:]
        return type(self)(shape, self.dtype, _Pointer(self.data.mem, skipped))

    def __setitem__(self, key, value):
        assert key is Ellipsis
        self.write(value.read())

    def __ne__(self, other):
        return self.get() != other

    def __int__(self):
        return int(self.get())
