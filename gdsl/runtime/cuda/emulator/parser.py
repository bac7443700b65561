"""PTX text to one flat list of instructions.

Calls are inlined, parameters become registers, and a guard on anything but a branch becomes a
branch around it, so that the rest of the emulator meets none of the three.
"""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gdsl.runtime.cuda.emulator.faults import Fault

TYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **{
        f"{family}{8 * size}": np.dtype(f"{kind}{size}")
        for family, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
}


class Register(NamedTuple):
    name: str
    dtype: np.dtype


class Address(NamedTuple):
    base: Register | str
    offset: int


# A string is a literal or the name of a variable or label; a list is `{a, b}` or `a|b`.
Operand = Register | Address | str | list["Operand"]


class Instruction(NamedTuple):
    """A branch is `bra label`, or `bra label, predicate` and `bra.not label, predicate`."""

    opcode: str
    operands: list[Operand]
    line: int
    text: str


class Variable(NamedTuple):
    space: str
    size: int
    initial: bytes


@dataclass
class Program:
    name: str
    parameters: list[Register] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x", "%laneid")

_FUNCTION = re.compile(r"\.(?:entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?[^{;]*\{")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local)\s+(?:\.align\s+\d+\s+)?\.(\w+)\s+([\w$]+)(?:\[(\d+)\])?"
    r"\s*(?:=\s*\{?([^};]*)\}?)?\s*;"
)
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)[^,)]*?([\w$]+)(?:\[\d+\])?\s*[,)]")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*);")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def parse(ptx: str, name: str) -> Program:
    """The kernel called `name`."""
    return _Parser(re.sub(r"//.*", "", ptx), name).program


def literal(text: str, dtype: np.dtype) -> np.ndarray:
    """A PTX constant, as an array of one element."""
    if text[:2] in ("0f", "0d", "0F", "0D"):
        size = 4 if text[1] in "fF" else 8
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return bits.view(dtype) if size == dtype.itemsize else bits.view(f"f{size}").astype(dtype)
    try:
        number = int(text.rstrip("U"), 0)
    except ValueError:
        raise Fault(f"Unknown operand `{text}`.") from None
    return np.array([number % 2**64], np.uint64).astype(dtype)


class _Parser:
    def __init__(self, ptx: str, name: str) -> None:
        self.ptx = ptx
        self.program = Program(name)
        self.functions = {match[2]: match for match in _FUNCTION.finditer(ptx)}
        self.serial = itertools.count()
        for space, kind, variable, count, values in _VARIABLE.findall(ptx):
            dtype = TYPES[kind]
            items = (literal(item, dtype).tobytes() for item in values.replace(",", " ").split())
            size = int(count or 1) * dtype.itemsize
            self.program.variables[variable] = Variable(space, size, b"".join(items))
        parameters = _PARAMETER.findall(self.functions[name][3] or "")
        self.program.parameters = [Register(f"{p}+0", TYPES[kind]) for kind, p in parameters]
        self._read_body(name, {})

    def _read_body(self, function: str, aliases: dict[str, str]) -> None:
        """Append a function's instructions. `aliases` maps its parameters to the caller's."""
        prefix = f"{next(self.serial)}:"
        scope = ChainMap({name: Register(name, TYPES["u32"]) for name in SPECIAL_REGISTERS})
        scope = scope.new_child()
        position = counted = self.functions[function].end()
        line = self.ptx.count("\n", 0, position) + 1
        while len(scope.maps) > 1:
            match = _STATEMENT.match(self.ptx, position)
            if match is None:
                raise Fault("The PTX ends inside a function.").at(self.program.name, line, "")
            line += self.ptx.count("\n", counted, match.start(1))
            counted, position, text = match.start(1), match.end(), " ".join(match[1].split())
            if text == "{":
                scope = scope.new_child()
            elif text == "}":
                scope = scope.parents
            elif text.endswith(":"):
                self._mark(prefix + text[:-1])
            elif text.startswith(".reg"):
                self._declare(text, scope, line)
            elif not text.startswith("."):
                try:
                    self._read_instruction(text, line, scope, prefix, aliases)
                except Fault as fault:
                    raise fault.at(self.program.name, line, text) from None
        self._mark(prefix + "return")

    def _declare(self, text: str, scope: ChainMap[str, Register], line: int) -> None:
        kind, names = text[4:-1].split(None, 1)
        if kind[1:] not in TYPES:
            raise Fault("Unknown register type.").at(self.program.name, line, text)
        serial = next(self.serial)
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{k}" for k in range(int(count))] if count else [stem]:
                scope[name] = Register(f"{serial}:{name}", TYPES[kind[1:]])

    def _mark(self, label: str) -> None:
        self.program.labels[label] = len(self.program.instructions)

    def _read_instruction(
        self,
        text: str,
        line: int,
        scope: ChainMap[str, Register],
        prefix: str,
        aliases: dict[str, str],
    ) -> None:
        def emit(opcode: str, *operands: Operand) -> None:
            self.program.instructions.append(Instruction(opcode, list(operands), line, text))

        match = _INSTRUCTION.fullmatch(text)
        if match is None:
            raise Fault("Unknown instruction.")
        negated, guard, opcode, rest = match.groups()
        words = [word.strip() for word in _OPERAND.findall(rest)]
        family = opcode.partition(".")[0]
        if family in ("bra", "ret"):
            target = prefix + (words[0] if family == "bra" else "return")
            emit("bra.not" if negated else "bra", target, *([scope[guard]] if guard else []))
            return
        skip = f"{next(self.serial)}:skip"
        if guard:
            emit("bra" if negated else "bra.not", skip, scope[guard])
        if family == "call":
            self._inline(words)
        elif opcode.startswith(("ld.param", "st.param")):
            kind = opcode.rpartition(".")[2]
            place, values = (
                _operand(word, scope) for word in words[:: 1 if family == "st" else -1]
            )
            if not isinstance(place, Address) or not isinstance(place.base, str):
                raise Fault("Parameters can only be reached by name.")
            declared = {register.name: register for register in self.program.parameters}
            for k, value in enumerate(values if isinstance(values, list) else [values]):
                offset = place.offset + k * TYPES[kind].itemsize
                name = f"{aliases.get(place.base, place.base)}+{offset}"
                slot = declared.get(name) or Register(name, np.dtype(f"u{TYPES[kind].itemsize}"))
                if offset and (whole := declared.get(f"{place.base}+0")):
                    # The upper part of a kernel's argument.
                    slot = Register(name, TYPES[f"b{8 * whole.dtype.itemsize}"])
                    emit(f"shr.b{8 * whole.dtype.itemsize}", slot, whole, str(8 * offset))
                emit(f"mov.{kind}", *((slot, value) if family == "st" else (value, slot)))
        else:
            emit(opcode, *(_operand(word, scope) for word in words))
        if guard:
            self._mark(skip)

    def _inline(self, words: list[str]) -> None:
        callee = next(word for word in words if not word.startswith("("))
        if callee not in self.functions:
            raise Fault(f"Unknown function `{callee}`.")
        header = self.functions[callee]
        formal = [name for _, name in _PARAMETER.findall((header[1] or "") + (header[3] or ""))]
        actual = re.findall(r"[\w$]+", " ".join(word for word in words if word != callee))
        self._read_body(callee, dict(zip(formal, actual)))


def _operand(word: str, scope: ChainMap[str, Register]) -> Operand:
    if word.startswith("{") or "|" in word:
        return [_operand(part.strip(), scope) for part in re.split(r"[,|]", word.strip("{}"))]
    if word.startswith("["):
        base, _, offset = word[1:-1].replace(" ", "").partition("+")
        return Address(scope.get(base, base), int(offset or "0", 0))
    return scope.get(word, word)
