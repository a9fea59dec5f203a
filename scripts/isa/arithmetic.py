"""What the opcodes compute that addresses and branches can depend on, by the ISA manuals.

An opcode is a unit, an operation and the types of its result and sources: v_mad_u64_u32 is `mad`. Floats are
here because integer division uses them.
"""

import functools
import math
import operator
import re
import struct
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
WORD = 0xFFFFFFFF


def signed(number: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (number & 2 * sign - 1 ^ sign) - sign


def to_float(word: int) -> float:
    return float(struct.unpack("f", struct.pack("I", word & WORD))[0])


def from_float(number: float) -> int:
    return int(struct.unpack("I", struct.pack("f", number))[0])


def truncate(number: float, kind: str) -> int:
    least = -(1 << 31) if kind == "i" else 0
    return 0 if math.isnan(number) else int(min(max(number, least), least + WORD))


def bit_field(number: int, first: int, count: int, is_signed: bool) -> int:
    return signed(number >> first, count) if is_signed and count else number >> first & (1 << count) - 1


def permute_bytes(high: int, low: int, selectors: int) -> int:
    source = (high << 32 | low).to_bytes(8, "little")
    source += bytes(255 * (byte >> 7) for byte in source[1::2]) + b"\0\xff"
    return int.from_bytes(bytes(source[min(pick, 13)] for pick in selectors.to_bytes(4, "little")), "little")


def operations(kind: str, bits: int, is_scalar: bool) -> dict[str, Function]:
    """Each is given its sources as numbers of their type. A carry is the bit above the result."""
    last, ones = bits - 1, (1 << bits) - 1

    def leading(a: int) -> int:
        return bits - (~a if a < 0 else a).bit_length() if a not in (0, -1) else -1

    table: dict[str, Function] = {
        "cvt sext": lambda a: a,
        "not": operator.invert,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "nand": lambda a, b: ~(a & b),
        "nor": lambda a, b: ~(a | b),
        "xnor": lambda a, b: ~(a ^ b),
        "andn2 and_not1": lambda a, b: a & ~b,
        "orn2 or_not1": lambda a, b: a | ~b,
        "or3": lambda a, b, c: a | b | c,
        "xor3": lambda a, b, c: a ^ b ^ c,
        "and_or": lambda a, b, c: a & b | c,
        "bfi": lambda mask, a, b: mask & a | ~mask & b,
        "bfm": lambda count, first: (1 << (count & last)) - 1 << (first & last),
        "bitset0": lambda a, bit: a & ~(1 << (bit & last)),
        "bitset1": lambda a, bit: a | 1 << (bit & last),
        "brev bfrev": lambda a: int(f"{a:0{bits}b}"[::-1], 2),
        "bcnt1": int.bit_count,
        "ff1 ffbl ctz": lambda a: (a & -a).bit_length() - 1,
        "flbit ffbh clz cls": leading,
        "perm": permute_bytes,
        "add addk add_co addk_co": operator.add,
        "sub sub_co": operator.sub,
        "subrev subrev_co": lambda a, b: b - a,
        "add3 addc addc_co add_co_ci": lambda a, b, c: a + b + c,
        "subb subb_co sub_co_ci": lambda a, b, c: a - b - c,
        "subbrev_co subrev_co_ci": lambda a, b, c: b - a - c,
        "xad": lambda a, b, c: (a ^ b) + c,
        "abs": abs,
        "min min3 min_num min3_num": min,
        "max max3 max_num max3_num": max,
        "med3": lambda *three: sorted(three)[1],
        "minmax": lambda a, b, c: max(min(a, b), c),
        "maxmin": lambda a, b, c: min(max(a, b), c),
        "mul mulk mul_lo": operator.mul,
        "mul_hi": lambda a, b: a * b >> 32,
        "mad mad_co fma fmaak fmamk madak madmk": lambda a, b, c: a * b + c,
        "mac fmac": lambda c, a, b: a * b + c,
        "rcp rcp_iflag s_rcp": lambda a: 1 / a if a else math.inf,
        "trunc": lambda a: math.modf(a)[1],
        "lshl": lambda a, count: a << (count & last),
        "lshr ashr": lambda a, count: a >> (count & last),
        "lshlrev": lambda count, a: a << (count & last),
        "lshrrev ashrrev": lambda count, a: a >> (count & last),
        "lshl_add": lambda a, count, b: (a << (count & last)) + b,
        "lshl_or": lambda a, count, b: a << (count & last) | b,
        "add_lshl": lambda a, b, count: a + b << (count & last),
        "alignbit": lambda high, low, count: (high << 32 | low) >> (count & last),
        "bfe": (lambda a, field: bit_field(a, field & last, field >> 16 & 127, kind == "i"))
        if is_scalar
        else (lambda a, first, count: bit_field(a & ones, first & last, count & last, kind == "i")),
    }
    for count in range(1, 5):
        table[f"lshl{count}_add"] = functools.partial(lambda count, a, b: (a << count & ones) + b, count)
    return {name: function for names, function in table.items() for name in names.split()}


# These read their destination before their other sources.
READS_DESTINATION = re.compile(r"[sv]_(addk|mulk|bitset|f?mac_)")
OPCODE = re.compile(r"([sv])_(\w+?)(?:_nc)?(?:_([biuf])(\d+))?_([biuf])(\d+)$")

COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: a < b or a > b,
    "o": lambda a, b: not (math.isnan(a) or math.isnan(b)),
    "u": lambda a, b: math.isnan(a) or math.isnan(b),
}


def decoder(kind: str, bits: int) -> Function | None:
    """None if a register already holds the number."""
    if kind == "f":
        return to_float
    if kind == "i":
        return functools.partial(signed, bits=bits)
    return ((1 << bits) - 1).__and__ if bits < 32 else None


@functools.cache
def model_of(opcode: str) -> Function | None:
    """From the sources' bits, the result's bits and any above them."""
    parts = OPCODE.match(opcode)
    if not parts or re.search("f(16|64)|_pk_", opcode):
        return None
    name, kind, bits = parts[2], parts[5], int(parts[6])
    result_kind, decode = parts[3] or kind, decoder(kind, bits)
    if not (function := operations(kind, bits, parts[1] == "s").get(name)):
        return None
    if name in ("mad", "mad_co") and parts[3]:  # the addend is of the result's type
        return (lambda a, b, c: decode(a) * decode(b) + c) if decode else function
    if result_kind == "f":
        return lambda *sources: from_float(function(*map(decode or int, sources)))
    if kind == "f":
        return lambda source: truncate(to_float(source), result_kind)
    return (lambda *sources: function(*map(decode, sources))) if decode else function


def comparison_of(opcode: str) -> tuple[Function | None, bool]:
    """The test, if it has a model, and its outcome on a tensor's numbers. Those are taken to be ordinary:
    none is NaN, equals another number or passes a bound. So the first step alone raises a row's maximum."""
    if parts := re.match(r"s_bitcmp(\d)_b(\d+)", opcode):
        wanted, width = int(parts[1]), int(parts[2])
        return lambda a, bit: int(a >> bit % width & 1 == wanted), False

    ((name, kind, bits),) = re.findall(r"_cmp[kx]?_(\w+?)_([iuf])(\d+)", opcode)
    negated = name not in COMPARISONS
    base = name.removeprefix("n") if negated else name
    on_data = base in COMPARISONS and (base in ("ne", "lg", "o")) != negated
    if base not in COMPARISONS or (kind == "f" and bits != "32"):
        return None, on_data
    test, decode = COMPARISONS[base], decoder(kind, int(bits)) or int
    return lambda a, b: int(test(decode(a), decode(b)) != negated), on_data
