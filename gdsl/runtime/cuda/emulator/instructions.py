"""Turns one instruction into a Python function, so that running it involves no more parsing."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gdsl.runtime.cuda.emulator import atomics, floats, integers
from gdsl.runtime.cuda.emulator.faults import Fault
from gdsl.runtime.cuda.emulator.integers import BOOL, U32, U64, Array, Meaning
from gdsl.runtime.cuda.emulator.memory import EmulatedMemory
from gdsl.runtime.cuda.emulator.parser import (
    TYPES,
    Address,
    Instruction,
    Operand,
    Register,
    literal,
)

# A register has an element for each running thread, or one that they all share. Its array is
# replaced and never changed, so registers may alias.
Registers = dict[str, Array]
Run = Callable[[Registers, Array, EmulatedMemory], None]
Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Array], None]

_CARRY = Register("carry", BOOL)
_SPACE = r"(?:\.(global|shared|local|const))?"
_TYPE = rf"\.({'|'.join(TYPES)})"
_ACCESS = re.compile(rf"(ld|st){_SPACE}(\.nc)?(?:\.v([24]))?{_TYPE}")
_RELAXED = re.compile(rf"ld\.relaxed\.gpu\.global{_TYPE}")
_ATOMIC = re.compile(rf"(atom|red){_SPACE}\.({'|'.join(atomics.OPERATIONS)}){_TYPE}")
_SHUFFLE = re.compile(r"shfl\.sync\.(idx|bfly)\.b32")


class Decoded(NamedTuple):
    run: Run
    reads: list[Register]
    writes: list[Register]
    source: Instruction


def decode(instruction: Instruction, addresses: Mapping[str, int]) -> Decoded:
    """Decode anything but a branch. `addresses` says where the kernel's variables are."""
    decoder = _Decoder(instruction, addresses)
    return Decoded(decoder.decode(), decoder.reads, decoder.writes, instruction)


def _select(chosen: Array, other: Array, condition: Array) -> Array:
    return np.where(condition, chosen, other)


def _meaning(opcode: str) -> Meaning | None:
    """For an instruction that only computes one register from others."""
    operation, _, kind = opcode.rpartition(".")
    if kind not in TYPES:
        return None
    dtype = TYPES[kind]
    match operation.split("."):
        # The windows of the state spaces do not overlap, so every address is already generic.
        case ["mov"] | ["cvta", *_]:
            return Meaning(lambda a: a, dtype, (dtype,))
        case ["selp"]:
            return Meaning(_select, dtype, (dtype, dtype, BOOL))
        case ["cvt", *modifiers, target] if target in TYPES:
            return floats.conversion(modifiers, TYPES[target], dtype)
    return (floats if dtype.kind == "f" else integers).meaning(operation, dtype)


class _Decoder:
    def __init__(self, instruction: Instruction, addresses: Mapping[str, int]) -> None:
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.addresses = addresses
        self.reads: list[Register] = []
        self.writes: list[Register] = []

    def decode(self) -> Run:
        opcode = self.opcode
        if opcode.startswith("mov.b") and any(isinstance(o, list) for o in self.operands):
            return self._repack(TYPES[opcode[4:]])
        meaning = _meaning(opcode)
        if meaning and len(meaning.inputs) == len(self.operands) - 1:
            return self._compute(meaning)
        if match := _ACCESS.fullmatch(opcode):
            name, space, cached, count, kind = match.groups("")
            if name == "st":
                return self._store(space, TYPES[kind])
            return self._load(space, TYPES[kind], int(count or 1), bool(cached))
        if match := _RELAXED.fullmatch(opcode):
            return self._atomic("atom", "global", "load", match[1])
        if match := _ATOMIC.fullmatch(opcode):
            return self._atomic(*match.groups(""))
        if match := integers.WITH_CARRY.fullmatch(opcode):
            return self._with_carry(match)
        if match := _SHUFFLE.fullmatch(opcode):
            return self._shuffle(match[1])
        if opcode in ("bar.sync", "barrier.sync") and self.operands == ["0"]:
            return lambda registers, threads, memory: memory.warps.sync_block(threads)
        if opcode == "bar.warp.sync":
            mask = self._reader(self.operands[0], U32)
            return lambda registers, threads, memory: memory.warps.sync_warp(
                threads, mask(registers)
            )
        raise Fault(f"Unknown instruction `{opcode}`.")

    def _reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        if isinstance(operand, str):
            constant = literal(str(self.addresses.get(operand, operand)), dtype)
            return lambda registers: constant
        if not isinstance(operand, Register):
            raise Fault("Unknown form of operand.")
        self.reads.append(operand)
        name = operand.name
        if operand.dtype == dtype:
            return operator.itemgetter(name)
        if operand.dtype.itemsize == dtype.itemsize:
            return lambda registers: registers[name].view(dtype)
        low_bits = np.dtype(f"u{dtype.itemsize}")
        return lambda registers: registers[name].astype(low_bits).view(dtype)

    def _writer(self, operand: Operand, dtype: np.dtype) -> Writer:
        if operand == "_":
            return lambda registers, value: None
        if not isinstance(operand, Register):
            raise Fault("Unknown form of operand.")
        self.writes.append(operand)
        name, declared = operand
        if declared == dtype:
            return lambda registers, value: registers.__setitem__(name, value)
        convert = np.ndarray.view if declared.itemsize == dtype.itemsize else np.ndarray.astype
        return lambda registers, value: registers.__setitem__(name, convert(value, declared))

    def _address(self, operand: Operand) -> Reader:
        if not isinstance(operand, Address):
            raise Fault("Unknown form of address.")
        dtype = operand.base.dtype if isinstance(operand.base, Register) else U64
        base, offset = self._reader(operand.base, dtype), literal(str(operand.offset), dtype)
        if dtype == U64 and operand.offset == 0:
            return base
        return lambda registers: (base(registers) + offset).astype(U64, copy=False)

    def _compute(self, meaning: Meaning) -> Run:
        function = meaning.function
        inputs = list(map(self._reader, self.operands[1:], meaning.inputs))
        write = self._writer(self.operands[0], meaning.result)
        match inputs:
            case [a]:
                return lambda registers, _, __: write(registers, function(a(registers)))
            case [a, b]:
                return lambda registers, _, __: write(
                    registers, function(a(registers), b(registers))
                )
        return lambda registers, _, __: write(
            registers, function(*[read(registers) for read in inputs])
        )

    def _repack(self, whole: np.dtype) -> Run:
        """`mov` between a register and its parts, lowest first."""
        targets, sources = map(_as_list, self.operands)
        source_type, target_type = (
            np.dtype(f"u{whole.itemsize // len(side)}") for side in (sources, targets)
        )
        inputs = [self._reader(source, source_type) for source in sources]
        outputs = [self._writer(target, target_type) for target in targets]

        def run(registers: Registers, threads: Array, memory: EmulatedMemory) -> None:
            parts = np.stack(np.broadcast_arrays(*[read(registers) for read in inputs]), axis=1)
            for write, column in zip(outputs, parts.view(target_type).T):
                write(registers, column)

        return run

    def _with_carry(self, match: re.Match[str]) -> Run:
        name, takes_carry, part, gives_carry, _ = match.groups()
        dtype = TYPES[self.opcode[-3:]]
        inputs = [self._reader(operand, dtype) for operand in self.operands[1:]]
        carry = self._reader(_CARRY if takes_carry else "0", BOOL)
        write = self._writer(self.operands[0], np.dtype(f"u{dtype.itemsize}"))
        write_carry = self._writer(_CARRY if gives_carry else "_", BOOL)

        def run(registers: Registers, threads: Array, memory: EmulatedMemory) -> None:
            values = [read(registers) for read in inputs]
            total, overflow = integers.add_with_carry(name, part, values, carry(registers))
            write(registers, total)
            write_carry(registers, overflow)

        return run

    def _load(self, space: str, dtype: np.dtype, count: int, cached: bool) -> Run:
        address = self._address(self.operands[1])
        outputs = [self._writer(target, dtype) for target in _as_list(self.operands[0])]

        def run(registers: Registers, threads: Array, memory: EmulatedMemory) -> None:
            rows = memory.load(space, threads, address(registers), dtype, count, cached)
            for column, write in enumerate(outputs):
                write(registers, rows[:, column])

        return run

    def _store(self, space: str, dtype: np.dtype) -> Run:
        address = self._address(self.operands[0])
        inputs = [self._reader(source, dtype) for source in _as_list(self.operands[1])]
        return lambda registers, threads, memory: memory.store(
            space, threads, address(registers), [read(registers) for read in inputs]
        )

    def _atomic(self, name: str, space: str, operation: str, kind: str) -> Run:
        target, place, *sources = self.operands if name == "atom" else ["_", *self.operands]
        address, apply = self._address(place), atomics.OPERATIONS[operation]
        inputs = [self._reader(source, TYPES[kind]) for source in sources]
        write = self._writer(target, TYPES[kind])

        def run(registers: Registers, threads: Array, memory: EmulatedMemory) -> None:
            # A load has no operand, and gets one only to show its type.
            values = [read(registers) for read in inputs] or [np.zeros(1, TYPES[kind])]
            write(registers, memory.update(space, threads, address(registers), apply, values))

        return run

    def _shuffle(self, mode: str) -> Run:
        inputs = [self._reader(operand, U32) for operand in self.operands[1:]]
        outputs = list(map(self._writer, _as_list(self.operands[0]), (U32, BOOL)))

        def run(registers: Registers, threads: Array, memory: EmulatedMemory) -> None:
            results = memory.warps.shuffle(mode, threads, *[read(registers) for read in inputs])
            for write, result in zip(outputs, results):
                write(registers, result)

        return run


def _as_list(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]
