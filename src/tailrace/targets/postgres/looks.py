"""What a transaction has to know about a table before writing it, and cannot take from an earlier description."""

from collections.abc import Sequence
from typing import NamedTuple

from tailrace.drivers.postgres.connection import literal, quote
from tailrace.targets.postgres.catalog import FAMILY, fires
from tailrace.targets.sql.dialect import Stored

_BEFORE_ROW = 3
"""These bits of a trigger's type say BEFORE and FOR EACH ROW."""

# Planning this takes several times as long as running it, and every cycle runs it.
PREPARE_LOOKS = f"""
PREPARE tailrace_looks (text[]) AS
SELECT {fires("family")},
    EXISTS (SELECT FROM pg_class
            WHERE oid = ANY (family) AND relpages > 0 AND reltuples >= 0 AND reltuples * 10 < relpages),
    ARRAY(SELECT format_type(atttypid, atttypmod) FROM pg_attribute
          WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
    EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R'))
        OR EXISTS (SELECT FROM pg_trigger
                   WHERE tgrelid = ANY (family) AND tgenabled IN ('A', 'R') AND tgtype & {_BEFORE_ROW} = {_BEFORE_ROW}),
    (SELECT min(rulename::text) FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R') AND is_instead)
FROM unnest($1::regclass[]) WITH ORDINALITY wanted (oid, place)
JOIN pg_class c ON c.oid = wanted.oid, {FAMILY} ORDER BY place
"""


class Look(NamedTuple):
    fires: bool
    """A write would set off a trigger, a rule or a foreign key."""
    misleads: bool
    """The statistics say that a large table is nearly empty."""
    types: list[str]
    intercepts: bool
    """A rule, or a trigger that can skip a row, stays active when the others are silenced."""
    instead_rule: str | None
    """Such a rule with this name replaces a write, and the server may then count the rows of another table."""

    def agrees_with(self, table: Stored) -> bool:
        return self.types == [column.declared for column in table.columns.values()]


def looks_query(tables: Sequence[Stored]) -> str:
    """It gives a `Look` for each table, in order. The caller has locked them."""
    names = ", ".join(literal(quote(*table.name)) for table in tables)
    return f"EXECUTE tailrace_looks (ARRAY[{names}])"
