"""Carries out the scalar and vector instructions that touch only registers."""

import re
from collections.abc import Callable

from .arithmetic import OPCODE, READS_DESTINATION, WORD, comparison_of, model_of, signed
from .listing import Instruction
from .value import (
    DATA,
    PartlyKnown,
    Unknown,
    Value,
    each_lane,
    first_unknown,
    from_lanes,
    in_lane,
    lanewise,
    select,
)
from .wave import FIELDS, Reader, Wave, lane_bits, reader, registers_in

# Results are worked out before any is written, since the halves of a dual-issued pair read first.
Results = list[tuple[tuple[str, ...], Value]]
Calculation = Callable[[Wave], Results]

SCC = ("scc",)
SCC_IF_NOT_ZERO = re.compile(r"s_(n?and|n?or|xn?or|not|lsh[lr]_|ashr|bfe|abs|bcnt)")
SCC_IF_CARRY = re.compile(r"s_(add|sub)\w*_u32")
HAS_CARRY_OUT = re.compile(r"v_(\w+_co_|mad_[iu]64|div_scale)")
HAS_CARRY_IN = re.compile(r"[sv]_(addc|subb|\w+_co_ci)")
MODELLED_MODIFIERS = {"src0_sel", "src1_sel", "dst_sel", "dst_unused", "bitop3"}
FLOAT_ARITHMETIC = re.compile(r"v_(?!cmp|div_scale)\w*_f(16|32)")


def mask_of(wave: Wave, bits: Value) -> Value:
    """Of the active lanes."""
    lanes = [bit if active else 0 for active, bit in zip(wave.active, each_lane(bits), strict=False)]
    return first_unknown(lanes) or sum(bit << lane for lane, bit in enumerate(lanes))


def bits_of(wave: Wave, mask: Value) -> Value:
    return list(lane_bits(mask, wave.lanes)) if isinstance(mask, int) else mask


def unmodelled(opcode: str, results: list[str], sources: list[Reader]) -> Calculation:
    names, unknown = [registers_in(operand) for operand in results], Unknown(opcode)

    def calculate(wave: Wave) -> Results:
        values = [source(wave) for source in sources]
        has_data = any(value is DATA or type(value) is PartlyKnown for value in values)
        return [(each, DATA if has_data else unknown) for each in names]

    return calculate


def compare(opcode: str, operands: list[str], sources: list[Reader]) -> Calculation:
    test, on_data = comparison_of(opcode)

    def outcome(a: Value, b: Value) -> Value:
        if PartlyKnown in (type(a), type(b)):
            return from_lanes(list(map(outcome, each_lane(a), each_lane(b))))
        return int(on_data) if DATA in (a, b) else lanewise(test, a, b) if test else Unknown(opcode)

    def calculate(wave: Wave) -> Results:
        result = outcome(sources[-2](wave), sources[-1](wave))
        if opcode[0] == "s":
            return [(SCC, result)]
        mask = mask_of(wave, result) if result != 0 else 0
        explicit = [(registers_in(operands[0]), mask)] * (len(operands) > 2)
        return explicit + [(wave.exec, mask)] * ("cmpx" in opcode)

    return calculate


def choose(opcode: str, names: tuple[str, ...], sources: list[Reader]) -> Calculation:
    def calculate(wave: Wave) -> Results:
        first, second, *mask = (source(wave) for source in sources)
        condition = wave.read(SCC) if opcode[0] == "s" else mask[0] if mask else wave.read(wave.vcc)
        if not isinstance(condition, int):
            return [(names, first_unknown([condition, first, second]) or DATA)]
        if opcode[0] == "s":
            return [(names, first if condition else second)]
        return [(names, select(lane_bits(condition, wave.lanes), second, first))]

    return calculate


def across_lanes(name: str, names: tuple[str, ...], sources: list[Reader]) -> Calculation:
    def calculate(wave: Wave) -> Results:
        value, *rest = (source(wave) for source in sources)
        if name == "readfirstlane":
            return [(names, in_lane(value, wave.active.index(1) if 1 in wave.active else 0))]
        if name.startswith("mbcnt"):
            below = [(1 << lane) - 1 >> 32 * (name == "mbcnt_hi") for lane in range(wave.lanes)]
            return [(names, lanewise(lambda a, b, lower: (a & lower).bit_count() + b, value, rest[0], below))]
        if not isinstance(lane := rest[0], int):
            return [(names, lane)]
        if name == "readlane":
            return [(names, in_lane(value, lane % wave.lanes))]
        bits = lane_bits(1 << lane % wave.lanes, wave.lanes)  # writelane ignores exec
        wave.registers[names[0]] = select(bits, value, wave.registers[names[0]])
        return []

    return calculate


def save_exec(opcode: str, names: tuple[str, ...], source: Reader) -> Calculation | None:
    if not (model := model_of(opcode.replace("_saveexec", ""))):
        return None

    def calculate(wave: Wave) -> Results:
        old = wave.read(wave.exec)
        new = lanewise(lambda a, b: model(a, b) & (1 << wave.lanes) - 1, source(wave), old)
        return [(names, old), (wave.exec, new), (SCC, lanewise(lambda mask: int(mask != 0), new))]

    return calculate


def scalar_condition(opcode: str, bits: int) -> Callable[[int, int], int] | None:
    """SCC, from the result and the first source."""
    if SCC_IF_NOT_ZERO.match(opcode):
        return lambda result, _: int(result & (1 << bits) - 1 != 0)
    if SCC_IF_CARRY.match(opcode):
        return lambda result, _: result >> 32 & 1
    if re.match(r"s_(add|sub)\w*_i32", opcode):
        return lambda result, _: int(result != signed(result, 32))
    if re.match("s_m(in|ax)_[iu]", opcode):
        return lambda result, first: int(result & WORD == first)
    return None


def arithmetic(opcode: str, results: list[str], sources: list[Reader]) -> Calculation | None:
    if not (model := model_of(opcode)):
        return None
    names, carry_out = registers_in(results[0]), registers_in(results[1]) if len(results) > 1 else ()
    bits, has_carry_in = 32 * len(names), bool(HAS_CARRY_IN.match(opcode))
    condition = scalar_condition(opcode, bits)

    def calculate(wave: Wave) -> Results:
        values = [source(wave) for source in sources]
        if has_carry_in:
            values[2:] = [wave.read(SCC) if opcode[0] == "s" else bits_of(wave, values[2])]
        result = lanewise(model, *values)
        written = [(names, result)]
        if carry_out:
            written.append((carry_out, mask_of(wave, lanewise(lambda whole: whole >> bits & 1, result))))
        if condition:
            written.append((SCC, lanewise(condition, result, values[0])))
        return written

    return calculate


def into_field(calculation: Calculation, field: str, preserve: bool) -> Calculation:
    """For a result that is 16 bits or fewer of its register. The rest counts as 0 if it is unknown."""
    first, count = FIELDS[field]
    ones = (1 << count) - 1 << first

    def calculate(wave: Wave) -> Results:
        (names, value), *rest = calculation(wave)
        old = wave.read(names)
        old = old if preserve and type(old) in (int, list) else 0
        return [(names, lanewise(lambda a, b: a & ~ones | b << first & ones, old, value)), *rest]

    return calculate


def sources_of(opcode: str, operands: list[str], modifiers: dict[str, str]) -> list[Reader]:
    if re.match(r"s_(mov|add|mul|cmp)k_.*i32", opcode):  # a signed constant of 16 bits
        operands = [*operands[:-1], str(signed(int(operands[-1], 0), 16))]
    widths = [64 if opcode.endswith("64") else 32] * 2 + [64 if "64" in opcode else 32] * len(operands)
    return [reader(each, widths[n], modifiers.get(f"src{n}_sel", "")) for n, each in enumerate(operands)]


def move(opcode: str, operands: list[str], modifiers: dict[str, str]) -> Calculation:
    """A register at a time, since the two of a pair need not be one number."""
    names, sources = registers_in(operands[0]), registers_in(operands[1])
    if opcode == "v_swap_b32":
        names, sources = names + sources, sources + names
    if opcode == "v_pk_mov_b32":
        halves = zip(operands[1:], modifiers.get("op_sel", "[0,0]")[1:-1].split(","), strict=True)
        sources = tuple((registers_in(pair) or (pair, pair))[int(half)] for pair, half in halves)
    moves = list(zip(names, map(reader, sources), strict=True))
    return lambda wave: [((name,), source(wave)) for name, source in moves]


def truth_table(table: int, names: tuple[str, ...], sources: list[Reader]) -> Calculation:
    rows = [row for row in range(8) if table >> row & 1]

    def look_up(a: int, b: int, c: int) -> int:
        return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)

    return lambda wave: [(names, lanewise(look_up, *(source(wave) for source in sources)))]


def whole_calculation(opcode: str, operands: list[str], modifiers: dict[str, str]) -> Calculation:
    if re.match(r"[sv]_(bit)?cmp", opcode):
        return compare(opcode, operands, sources_of(opcode, operands[-2:], modifiers))
    if opcode in ("v_swap_b32", "v_pk_mov_b32") or (
        opcode.endswith("_mov_b64") and registers_in(operands[1])
    ):
        return move(opcode, operands, modifiers)

    count = 2 if HAS_CARRY_OUT.match(opcode) else 1
    results, names = operands[:count], registers_in(operands[0])
    sources = sources_of(opcode, operands[0 if READS_DESTINATION.match(opcode) else count :], modifiers)
    name = parts[2] if (parts := OPCODE.match(opcode)) else ""
    names_halves = any(operand.endswith((".l", ".h")) for operand in operands)  # op_sel then says the same

    if modifiers.keys() - MODELLED_MODIFIERS - ({"op_sel"} if names_halves else set()):
        return unmodelled(opcode, results, sources)
    if name in ("mov", "movk") or name.startswith("accvgpr"):
        return lambda wave: [(names, sources[0](wave))]
    if name in ("cselect", "cndmask"):
        return choose(opcode, names, sources)
    if name in ("readfirstlane", "readlane", "writelane", "mbcnt_lo", "mbcnt_hi"):
        return across_lanes(name, names, sources)
    if name == "bitop3":
        return truth_table(int(modifiers.get("bitop3", "0"), 0), names, sources)
    if name.endswith("saveexec"):
        return save_exec(opcode, names, sources[0]) or unmodelled(opcode, results, sources)
    return arithmetic(opcode, results, sources) or unmodelled(opcode, results, sources)


def calculation_of(instruction: Instruction) -> Calculation:
    opcode = re.sub(r"_dual|_e32|_e64|_sdwa", "", instruction.opcode)
    operands, modifiers = instruction.arguments
    calculation = whole_calculation(opcode, operands, modifiers)
    field = modifiers.get("dst_sel") or operands[0].partition(".")[2]
    if field in FIELDS and "_cmp" not in opcode:
        return into_field(calculation, field, modifiers.get("dst_unused") != "UNUSED_PAD")
    return calculation


def alu_action(instruction: Instruction) -> Callable[[Wave], None]:
    halves = instruction.halves
    first, *second = map(calculation_of, halves)

    def act(wave: Wave) -> None:
        results = first(wave)
        for calculation in second:
            results += calculation(wave)
        for names, value in results:
            wave.write(names, value)

    if not all(FLOAT_ARITHMETIC.match(half.opcode) for half in halves):
        return act
    operands = [list(map(registers_in, half.arguments[0])) for half in halves]
    inputs = [[names[0] for names in sources if names] for _, *sources in operands]
    outputs = {name: DATA for names, *_ in operands for name in names}

    def act_on_floats(wave: Wave) -> None:
        """The same, but quick for most of a main loop."""
        if wave.is_whole and all(DATA in map(wave.registers.get, names) for names in inputs):
            wave.registers.update(outputs)
        else:
            act(wave)

    return act_on_floats
