"""float32 sin, cos and tan. libdevice's reduce a large angle in float64 and local memory."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir

from gdsl.codegen.cuda.language.compiler import (
    GLOBAL_SPACE,
    I1,
    I32,
    I64,
    cgutils,
)

_TWO_OVER_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # times 2**198


def emit_trigonometry(builder: Any, name: str, x: Any) -> Any:
    # |x| = mantissa * 2**(exponent - 150), so only 96 bits of 2/pi, chosen by the exponent,
    # affect the number of quarter turns modulo 4 (Payne and Hanek). It gets 62 fraction bits.
    if "two_over_pi" not in builder.module.globals:
        windows = [_TWO_OVER_PI << exponent >> 254 for exponent in range(256)]
        words = [word for w in windows for word in ((w >> 32) % 2**64, w % 2**32)]
        kind = ir.ArrayType(I64, len(words))
        table = cgutils.add_global_variable(builder.module, kind, "two_over_pi", GLOBAL_SPACE)
        table.initializer, table.global_constant, table.linkage = kind(words), True, "internal"
    table, bits = builder.module.globals["two_over_pi"], builder.bitcast(x, I32)
    row = builder.and_(builder.lshr(bits, I32(22)), I32(510))
    mantissa = builder.zext(builder.or_(builder.and_(bits, I32(2**23 - 1)), I32(2**23)), I64)
    high, low = (
        builder.mul(mantissa, builder.load(builder.gep(table, [I32(0), index])))
        for index in (row, builder.add(row, I32(1)))
    )
    turns = builder.add(high, builder.lshr(low, I64(32)))
    turns = builder.select(builder.icmp_signed("<", bits, I32(0)), builder.neg(turns), turns)
    quadrant = builder.lshr(builder.add(turns, I64(2**61)), I64(62))
    fraction = builder.sitofp(builder.shl(turns, I64(2)), x.type)
    # Adding x * 0 makes the angle NaN when x is not finite.
    angle = builder.fadd(
        builder.fmul(fraction, x.type(math.pi / 2**65)), builder.fmul(x, x.type(0))
    )
    angle = builder.select(builder.fcmp_ordered("<", builder.fmul(x, x), x.type(0.6)), x, angle)

    def taylor(highest: int) -> Any:
        total, square = x.type(0), builder.fmul(angle, angle)
        for power in range(highest, -1, -2):
            term = x.type((-1) ** (power // 2) / math.factorial(power))
            total = builder.fadd(builder.fmul(total, square), term) if power < highest else term
        return total

    def sine(quadrant: Any) -> Any:
        odd, lower_half = (builder.trunc(builder.lshr(quadrant, I64(k)), I1) for k in (0, 1))
        value = builder.select(odd, taylor(10), builder.fmul(angle, taylor(9)))
        return builder.select(lower_half, builder.fsub(x.type(-0.0), value), value)

    both = {"sin": sine(quadrant), "cos": sine(builder.add(quadrant, I64(1)))}
    return builder.fdiv(*both.values()) if name == "tan" else both[name]
