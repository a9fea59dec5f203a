"""What a register holds while a wave is followed: a number, a number for each lane, or something unknown."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Unknown:
    cause: str


# It follows from the numbers in a tensor. Any other unknown is the result of an opcode that has no model.
DATA = Unknown("a tensor's numbers")


class PartlyKnown(list[Any]):
    """A number or an unknown for each lane. A plain list holds only numbers."""


Value = int | list[Any] | Unknown


def first_unknown(values: Iterable[Value]) -> Unknown | None:
    """DATA comes before any other."""
    found = None
    for value in values:
        if value is DATA:
            return DATA
        if type(value) is Unknown:
            found = value
    return found


def from_lanes(lanes: list[Any]) -> Value:
    kinds = set(map(type, lanes))
    if Unknown not in kinds:
        return lanes
    return PartlyKnown(lanes) if len(kinds) > 1 else first_unknown(lanes) or DATA


def each_lane(value: Value) -> Iterable[Any]:
    return value if isinstance(value, list) else itertools.repeat(value)


def in_lane(value: Value, lane: int) -> Value:
    return value[lane] if isinstance(value, list) else value


def lanewise(function: Callable[..., int], *values: Value) -> Value:
    kinds = set(map(type, values))
    if Unknown in kinds:
        return first_unknown(values) or DATA
    if PartlyKnown in kinds:
        lanes = zip(*map(each_lane, values), strict=False)
        return from_lanes([first_unknown(lane) or function(*lane) for lane in lanes])
    return list(map(function, *map(each_lane, values))) if list in kinds else function(*values)


def select(bits: Sequence[int], if_set: Value, otherwise: Value) -> Value:
    if if_set is otherwise or 0 not in bits:
        return if_set
    if 1 not in bits:
        return otherwise
    lanes = zip(bits, each_lane(if_set), each_lane(otherwise), strict=False)
    return from_lanes([first if bit else second for bit, first, second in lanes])


def known(value: Value, use: str) -> Any:
    if isinstance(value, Unknown):
        raise LookupError(f"{use} depends on {value.cause}")
    return value
