"""Kernel source to PTX, and PTX to machine code. Neither step needs a GPU or its driver."""

from __future__ import annotations

import functools
import importlib.metadata
import linecache
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gdsl.errors import DeviceError, how_to_install
from gdsl.native import cache

Capability = tuple[int, int]
OLDEST = (7, 5)  # that CUDA 13 compiles for

_INSTALL = how_to_install("cuda-compiler")
_COUNTS = struct.Struct("<4q")  # what a cached `Assembled` holds ahead of its machine code


class Assembled(NamedTuple):
    """A kernel's machine code, and what it uses. All but `shared_bytes` are for one thread."""

    cubin: bytes
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


def is_installed() -> bool:
    """Whether the packages that compile kernels are present. Numba is not imported."""
    try:
        compiler_identity()
    except DeviceError:
        return False
    return True


def compile_ptx(
    source: str, name: str, capability: Capability = (8, 0), max_threads: int | None = None
) -> str:
    """The PTX of the function `name` in `source`, as an entry of that name. Cached on disk.

    `source` is a module written in `language`. `max_threads` is the largest block that will be
    launched; stating it lets the assembler budget registers.
    """
    key = cache.key(compiler_identity(), source, name, str(capability), str(max_threads))

    def build() -> bytes:
        from gdsl.codegen.cuda.language import compiler

        # Numba's errors quote the failing line through linecache.
        file = f"<gdsl kernel {name} {key[:12]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(compile(source, file, "exec", dont_inherit=True), namespace)
        return _tidy(compiler.compile_kernel(namespace[name], capability, max_threads), name)

    return cache.fetch(key, ".ptx", build).decode()


def assemble(ptx: str, capability: Capability) -> Assembled:
    """Assemble PTX for a GPU of at least the capability it was compiled for. Cached on disk."""

    def build() -> bytes:
        cubin, *counts = _assembled(ptx, capability)
        return _COUNTS.pack(*counts) + cubin

    key = cache.key(compiler_identity(), _library_identity("nvJitLink"), ptx, str(capability))
    stored = cache.fetch(key, ".cubin", build)
    return Assembled(stored[_COUNTS.size :], *_COUNTS.unpack_from(stored))


def _assembled(ptx: str, capability: Capability) -> Assembled:
    try:
        from cuda.bindings import nvjitlink
    except ImportError as error:
        raise DeviceError(f"Assembling CUDA kernels needs nvJitLink. {_INSTALL}") from error

    def read(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    target = "sm_{}{}".format(*capability)
    # A hit in nvJitLink's own cache would leave the report empty.
    options = [f"-arch={target}", "-Xptxas=-v", "-verbose", "-no-cache"]
    # The assembler would fuse more products into sums, and round otherwise than the emulator did.
    options.append("-Xptxas=--fmad=false")
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        raise DeviceError(f"nvJitLink cannot assemble for {target}: {error}") from error
    try:
        text = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin, report = read("linked_cubin"), read("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        log = read("error_log").decode().strip("\0\n")
        raise DeviceError(f"The kernel does not assemble for {target}:\n{log}") from error
    finally:
        nvjitlink.destroy(linker)

    def largest(what: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {what}", report)), default=0)

    counts = ("registers", "bytes spill stores", "(?:bytes )?stack", "bytes smem")
    return Assembled(cubin, *map(largest, counts))


@functools.cache
def compiler_identity() -> str:
    """Everything besides a kernel's source that decides its PTX."""
    try:
        versions = [importlib.metadata.version(p) for p in ("numba-cuda", "numba")]
    except importlib.metadata.PackageNotFoundError as error:
        raise DeviceError(f"Compiling CUDA kernels needs `{error.name}`. {_INSTALL}") from error
    language = sorted(Path(__file__).with_name("language").glob("*.py"))
    files = [Path(__file__), *language, Path(cache.__file__).with_stem("atomics")]
    texts = (file.read_text(encoding="utf-8") for file in files)
    # numba-cuda asks NVRTC which GPUs there are, so that must be present too.
    return cache.key(*versions, *map(_library_identity, ("nvvm", "nvrtc")), *texts)


def library_path(name: str, extra: str = "cuda-compiler") -> Path:
    """Where one of NVIDIA's libraries is: in a wheel, in conda, or in the system's toolkit."""
    try:
        from cuda import pathfinder

        return Path(pathfinder.load_nvidia_dynamic_lib(name).abs_path).resolve()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA's library {name} was not found ({str(error).splitlines()[0]}). Set CUDA_HOME to "
            f"a CUDA 13 toolkit, or: {how_to_install(extra)}"
        ) from error


@functools.cache
def _library_identity(name: str) -> str:
    # NVVM reports one version throughout a major release, so its file tells builds apart.
    path = library_path(name)
    return f"{path.name} {path.stat().st_size}"


def _tidy(ptx: str, name: str) -> bytes:
    """Drop Numba's mangled names, whose counters differ from one process to the next."""
    ptx = re.sub(r"^.*NumbaEnv.*\n", "", ptx, flags=re.MULTILINE)
    (mangled,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return ptx.replace(mangled, name).encode()
