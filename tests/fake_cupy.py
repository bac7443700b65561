"""What gdsl uses of CuPy 14, with its signatures and type checks, over the emulator.

Work is done at once, but each stream has a vector clock. So two uses of one block that a GPU need
not have run in order are an error, as is a host's read of a copy that nothing has waited for. As in
CuPy, the pool hands a freed block straight to the next request from the stream that allocated it.

Its array routines take only the arguments that CuPy's take, and no NumPy arrays. They are stricter
where CuPy would be silent: an index does not wrap, and nothing sorts or scans an empty array.
"""

import collections
import ctypes
import functools
import math
import operator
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
            **self._routines(),
        )

    def _routines(self):
        def made(values):
            return self.ndarray(values.shape, values.dtype).write(values)

        def on_arrays(function):
            return lambda *arrays: self.computed(function, *arrays)

        def argsort(a):
            assert a.ndim == 1 and a.size
            return self.computed(functools.partial(np.argsort, kind="stable"), a)

        def searchsorted(a, v, side="left"):
            _typed(self.ndarray, a, v)
            assert a.ndim == 1 and (np.diff(a.read()) >= 0).all()
            return self.computed(functools.partial(np.searchsorted, side=side), a, v)

        def flatnonzero(a):
            found = self.computed(np.flatnonzero, a)
            if a.size:  # the count comes to the host
                self.copied_out.append(4)
                self.stream.synchronize()
            return found

        def joining(function):
            def join(tup, axis=0):
                _typed(self.ndarray, *tup)
                return self.computed(lambda *arrays: function(arrays, axis), *tup)

            return join

        def add_at(a, indices, b):
            assert a.dtype == np.int32 and indices.read().min() >= 0
            np.add.at(values := self.operand(a), self.operand(indices), b)
            a.write(values)

        def ascontiguousarray(a, dtype):
            _typed(self.ndarray, a)
            return a if a.flags.c_contiguous and a.dtype == dtype else a.astype(dtype, order="C")

        return {
            "zeros": lambda shape, dtype: made(np.zeros(shape, dtype)),
            "ones": lambda shape, dtype: made(np.ones(shape, dtype)),
            "arange": lambda stop, dtype=None: made(np.arange(operator.index(stop), dtype=dtype)),
            "add": SimpleNamespace(at=add_at),
            "concatenate": joining(np.concatenate),
            "stack": joining(np.stack),
            **{x.__name__: on_arrays(x) for x in (np.where, np.minimum, np.maximum)},
            **{x.__name__: x for x in (argsort, searchsorted, flatnonzero, ascontiguousarray)},
        }

    def operand(self, x):
        if not isinstance(x, self.ndarray):
            _typed(int | float, x)
            return x
        assert x.device.id == self.device, "the array is not on the current device"
        return x.read()

    def computed(self, function, *operands):
        assert any(isinstance(x, self.ndarray) for x in operands)
        self.calls["routine"] += 1
        values = np.asarray(function(*map(self.operand, operands)))
        return self.ndarray(values.shape, values.dtype).write(values)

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
            self.copied_in.append(a.nbytes)
            return self.ndarray(a.shape, a.dtype).write(a)
        known = a.__cuda_array_interface__
        _typed(tuple, known["shape"])
        assert known.get("stream") != 0, "the interface forbids it"
        if known.get("stream"):
            self.streams[known["stream"] if known["stream"] > 2 else 0].synchronize()
        memory = _Memory(known["data"][0], 0, a, self.device)
        return self.ndarray(
            known["shape"], known["typestr"], _Pointer(memory, 0), known.get("strides")
        )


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
    """A view may be strided, and need not be aligned."""

    __array_ufunc__ = __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        dense = tuple(self.dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(self.ndim))
        self.strides = tuple(strides or dense)
        self.flags = SimpleNamespace(c_contiguous=self._outline().flags.c_contiguous)
        self.data = memptr or self.machine.malloc(self.nbytes)
        self.device = _Device(self.machine, self.data.mem.device_id)

    @property
    def __cuda_array_interface__(self):
        data = self.data.ptr if self.size else 0, False
        known = {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}
        return known | {"strides": None if self.flags.c_contiguous else self.strides}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def _outline(self):
        """A NumPy array of the same layout, whose elements must not be touched."""
        return np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)

    def _memory(self):
        """The elements in the emulator's memory, and whether each one's bytes are written."""
        self.machine.use(self.data.ptr)
        region, span = self.machine.memory._find(self.data.ptr, self.dtype.itemsize)
        layout = span.start, self.strides
        values = np.ndarray(self.shape, self.dtype, region.data[: region.size], *layout)
        shape, strides = (*self.shape, self.dtype.itemsize), (*self.strides, 1)
        return values, np.ndarray(shape, bool, region.written, span.start, strides), region

    def read(self):
        if not self.size:
            return np.empty(self.shape, self.dtype)
        values, written, region = self._memory()
        assert region.is_complete or written.all(), "unwritten memory is read"
        return values.copy()

    def write(self, values):
        if self.size:
            target, written, region = self._memory()
            target[...], written[...] = values, True
            region.note_writes()
        return self

    def fill(self, value):
        self.write(value)

    def get(self, stream=None, order="C", out=None, blocking=True):
        values = self.read()
        self.machine.copied_out.append(self.nbytes)
        self.machine.stream.synchronize()
        return values

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        return self.machine.computed(lambda x: x.astype(dtype), self)

    def copy(self, order="C"):
        return self.astype(self.dtype)

    def reshape(self, *shape):
        data = self.data if self.flags.c_contiguous else self.copy().data
        return type(self)(np.empty(self.shape, bool).reshape(*shape).shape, self.dtype, data)

    @property
    def T(self):
        return type(self)(self.shape[::-1], self.dtype, self.data, self.strides[::-1])

    def cumsum(self):
        assert self.size
        return self.machine.computed(np.cumsum, self)

    def _positions(self, key):
        ids = self.machine.operand(key)
        assert ids.dtype.kind == "i" and ids.min(initial=0) >= 0
        return ids

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, key):
        if isinstance(key, _Array):
            return self.machine.computed(lambda x: x[self._positions(key)], self)
        key = key if isinstance(key, tuple) else (key,)
        _typed(int | slice | type(...), *key)
        whole = self._outline()
        part = whole[key if ... in key else (*key, ...)]
        offset = self.data.ptr - self.data.mem.ptr + part.ctypes.data - whole.ctypes.data
        return type(self)(part.shape, self.dtype, _Pointer(self.data.mem, offset), part.strides)

    def __setitem__(self, key, value):
        if isinstance(key, _Array):
            values = self.read()
            values[self._positions(key)] = self.machine.operand(value)
            self.write(values)
        else:
            self[key].write(self.machine.operand(value))

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())


def _add_methods():
    def plain(function):
        return lambda self, *others: self.machine.computed(function, self, *others)

    def alone(function):
        return lambda self: self.machine.computed(function, self)

    for name in "add sub mul floordiv mod and eq ne lt le gt ge neg invert".split():
        function = getattr(operator, f"__{name}__")
        setattr(_Array, f"__{name}__", plain(function))
        if name in ("add", "sub", "mul"):
            setattr(_Array, f"__r{name}__", plain(lambda a, b, f=function: f(b, a)))
    for name in ("min", "max", "sum", "all"):
        setattr(_Array, name, alone(getattr(np, name)))


_add_methods()
