"""MariaDB's UUID, INET4 and INET6, which the log calls BINARY."""

from collections.abc import Callable, Sequence
from ipaddress import IPv4Address
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers.mysql.types import family
from tailrace.model.schema import Table
from tailrace.sources.mysql.layout import Field, Stored


class Disguise(NamedTuple):
    size: int
    spell: Callable[[pa.Array], pa.Array]
    """Is given the canonical text of the values' bytes."""


def _uuids(hexes: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(hexes, r"^..(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")


def _inet4(digits: str) -> str:
    return str(IPv4Address(int(digits, 16)))


def _inet6(digits: str) -> str:
    """As MariaDB prints it: the first of the longest runs of zero groups is left out, even a run of one."""
    groups = [f"{int(digits[at : at + 4], 16):x}" for at in range(0, 32, 4)]
    runs = [(at, end) for at in range(8) for end in range(at + 1, 9) if set(groups[at:end]) == {"0"}]
    if not runs:
        return ":".join(groups)
    start, end = max(runs, key=lambda run: run[1] - run[0])
    if (start, end) == (0, 6):
        return f"::{_inet4(digits[24:])}"
    if (start, end) == (0, 5) and groups[5] == "ffff":
        return f"::ffff:{_inet4(digits[24:])}"
    return f"{':'.join(groups[:start])}::{':'.join(groups[end:])}"


def _each(spelling: Callable[[str], str]) -> Callable[[pa.Array], pa.Array]:
    return lambda hexes: pa.array((spelling(text[2:]) for text in hexes.to_pylist()), pa.string())


DISGUISES = {"uuid": Disguise(16, _uuids), "inet4": Disguise(4, _each(_inet4)), "inet6": Disguise(16, _each(_inet6))}


def disguises(fields: Sequence[Field], known: Table | None) -> dict[str, str]:
    """The type of each field that the log calls BINARY although it is not.

    The catalog may be ahead of the log. A field that it lacks is taken for one that it has under a name not yet logged.
    """
    if not known or not any(field.stored is Stored.CHAR and field.charset == "binary" for field in fields):
        return {}
    types = {column.name: family(column.type) for column in known.columns}
    logged = {field.name for field in fields}
    renamed = [type_name for name, type_name in types.items() if name not in logged]
    found = {}
    for field in fields:
        candidates = [types[field.name]] if field.name in types else renamed
        if type_name := next((each for each in candidates if _is_disguised(field, each)), None):
            found[field.name] = type_name
            if field.name not in types:
                renamed.remove(type_name)
    return found


def _is_disguised(field: Field, type_name: str) -> bool:
    shape = field.stored, field.charset, field.precision
    return type_name in DISGUISES and shape == (Stored.CHAR, "binary", DISGUISES[type_name].size)
