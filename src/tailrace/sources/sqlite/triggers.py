"""Writes the triggers that log a table's changes.

REPLACE deletes the rows in its way and fires no trigger for them. So a BEFORE trigger sets aside the rows that
conflict with the new one, and the AFTER trigger logs as deleted those that have gone.
"""

from tailrace.model.batch import Op
from tailrace.model.schema import Kind
from tailrace.sources.sqlite.catalog import Structure, Term
from tailrace.sources.sqlite.changetable import BEFORE_UPDATE, Capture, ChangeTable
from tailrace.sources.sqlite.database import quote
from tailrace.sources.sqlite.ddl import words

_ROW = "tailrace_row"
# INSERT OR IGNORE leaves rows aside that no AFTER trigger sees. Keeping a few is enough for a nested statement
# not to clear those of the one that set it off.
_KEPT_ASIDE = 64


def odd_key(structure: Structure, row: str) -> str:
    """SQL that is true of a row whose primary key cannot name it on a target. Empty if there can be none."""
    tests = []
    for column in structure.columns:
        if column.name in (term.column for term in structure.primary_index):
            value = f"{row}.{quote(column.name)}"
            if column.nullable:
                tests.append(f"{value} IS NULL")
            if column.type.kind is Kind.TEXT:
                # Such text reads like a blob.
                tests.append(rf"{value} >= '\x' AND {value} < '\y'")
            if column.name not in structure.affinities:
                # Such text reads like a number.
                tests.append(f"{value} >= '-' AND {value} < ':'")
    return " OR ".join(tests)


class Triggers:
    def __init__(self, log: ChangeTable, structure: Structure, capture: Capture) -> None:
        self._log = log
        self._structure = structure
        self._id = capture.id
        self._key = capture.layout.key
        self._logged = [column.name for column in capture.layout.logged]
        self._slots = ", ".join(f"c{number}" for number in range(len(self._logged)))
        self._stored = f"{quote(structure.name)} AS {_ROW}"

    def statements(self) -> dict[str, str]:
        """By name, exactly as sqlite_master keeps them."""
        aside = self._log.displaced
        itself = self._is_aside("OLD")
        forget = f"DELETE FROM {aside} WHERE layout = {self._id} AND {itself}"
        refresh = f"UPDATE {aside} SET (place, {self._slots}) = ({self._place('NEW')}, {self._image('NEW')})"
        vacated = f"NOT {self._exists(self._same_identity(_ROW, 'OLD'))}"
        updated = f"{self._is_stored()} AND ({self._same_identity('NEW', 'OLD')} OR {vacated})"
        bodies = {
            "before insert": self._set_aside("1"),
            "before update": [
                *self._set_aside(f"NOT ({self._same_place(_ROW, 'OLD')})"),
                f"{forget} AND NOT ({self._same_place('NEW', 'OLD')})",
            ],
            "before delete": [forget],
            "after insert": [
                *self._log_replaced("1"),
                self._write(self._change(Op.INSERT, "NEW", self._is_stored())),
                *self._note_odd_key(),
            ],
            "after update": [
                *self._log_replaced(f"NOT ({itself})"),
                f"{refresh} WHERE layout = {self._id} AND {itself}",
                self._write(f"({self._id}, {BEFORE_UPDATE}, {self._image('OLD')})"),
                self._write(self._change(Op.UPDATE, "NEW", updated)),
                *self._note_odd_key(),
            ],
            "after delete": [self._write(self._change(Op.DELETE, "OLD", vacated))],
        }
        statements = {}
        for event, body in bodies.items():
            name = f"{self._log.prefix}_{self._id}_{event.replace(' ', '_')}"
            steps = "".join(f"  {step};\n" for step in body)
            statements[name] = (
                f"CREATE TRIGGER {name} {event.upper()} ON {quote(self._structure.name)} BEGIN\n{steps}END"
            )
        return statements

    def _image(self, row: str) -> str:
        return ", ".join(f"{row}.{quote(name)}" for name in self._logged)

    def _place(self, row: str) -> str:
        return f"{row}.{quote(self._structure.rowid)}" if self._structure.rowid else "NULL"

    def _exists(self, condition: str) -> str:
        return f"EXISTS (SELECT 1 FROM {self._stored} WHERE {condition})"

    def _same_primary_key(self, left: str, right: str) -> str:
        names = [(quote(term.column or ""), quote(term.collation)) for term in self._structure.primary_index]
        return " AND ".join(f"{left}.{name} = {right}.{name} COLLATE {collation}" for name, collation in names)

    def _same_place(self, left: str, right: str) -> str:
        if self._structure.rowid:
            return f"{self._place(left)} = {self._place(right)}"
        return self._same_primary_key(left, right)

    def _same_identity(self, left: str, right: str) -> str:
        keyed = self._key and self._structure.primary_index
        return self._same_primary_key(left, right) if keyed else self._same_place(left, right)

    def _is_aside(self, row: str) -> str:
        """Whether `row` is stored where the row set aside was."""
        aside = self._log.displaced
        if self._structure.rowid:
            return f"{self._place(row)} = {aside}.place"
        return " AND ".join(
            f"{row}.{quote(name or '')} = {aside}.c{self._logged.index(name or '')} COLLATE {quote(collation)}"
            for name, _, collation in self._structure.primary_index
        )

    def _is_stored(self) -> str:
        exact = ", ".join(f"{_ROW}.{quote(name)} COLLATE BINARY" for name in self._logged)
        stored = self._exists(f"{self._same_place(_ROW, 'NEW')} AND ({exact}) IS ({self._image('NEW')})")
        odd = self._key and odd_key(self._structure, "NEW")
        return f"{stored} AND NOT ({odd})" if odd else stored

    def _change(self, op: Op, row: str, sound: str) -> str:
        """A cascade or an earlier trigger may have changed the row again, and been logged first. Only a mend helps."""
        return f"({self._id}, CASE WHEN {sound} THEN {op.value} ELSE {Op.STALE.value} END, {self._image(row)})"

    def _write(self, values: str) -> str:
        return f"INSERT INTO {self._log.changes} (layout, op, {self._slots}) VALUES {values}"

    def _note_odd_key(self) -> list[str]:
        odd = self._key and odd_key(self._structure, "NEW")
        return [f"UPDATE {self._log.layouts} SET odd_key = 1 WHERE id = {self._id} AND ({odd})"] if odd else []

    def _set_aside(self, other: str) -> list[str]:
        structure = self._structure
        aside = self._log.displaced
        conflicts = [self._same_place(_ROW, "NEW")] if structure.rowid else []
        for unique in structure.uniques:
            condition = [f"({unique.condition})"] if unique.condition else []
            conflicts.append(" AND ".join([*map(self._matches_new, unique.terms), *condition]))
        if self._indexed() & structure.generated:
            # Before an update, SQLite generates values from only those columns that some trigger mentions.
            other += f" AND 1 IN (1, {', '.join(f'NEW.{quote(column.name)}' for column in structure.columns)})"
        oldest = f"SELECT seq FROM {aside} WHERE layout = {self._id} ORDER BY seq DESC LIMIT 1 OFFSET {_KEPT_ASIDE}"
        rows = f"SELECT {self._id}, {self._place(_ROW)}, {self._image(_ROW)} FROM {self._stored}"
        return [
            # 'now' stands still during a statement and its triggers.
            f"DELETE FROM {aside} WHERE at <> julianday('now') OR (layout = {self._id} AND seq <= ({oldest}))",
            *(f"INSERT INTO {aside} (layout, place, {self._slots}) {rows} WHERE {c} AND {other}" for c in conflicts),
        ]

    def _mentioned(self, term: Term) -> list[str]:
        found = words(term.expression)
        return [c.name for c in self._structure.columns if c.name == term.column or c.name.lower() in found]

    def _indexed(self) -> set[str]:
        return {name for unique in self._structure.uniques for term in unique.terms for name in self._mentioned(term)}

    def _matches_new(self, term: Term) -> str:
        def new(name: str) -> str:
            default = dict(self._structure.defaults).get(name)
            return f"coalesce(NEW.{quote(name)}, {default})" if default else f"NEW.{quote(name)}"

        collation = f"COLLATE {quote(term.collation)}"
        if term.column is not None:
            return f"{_ROW}.{quote(term.column)} = {new(term.column)} {collation}"
        # NEW has no affinity. A cast gives it back, but alters a value that does not fit, so both are tried.
        plain = {name: new(name) for name in self._mentioned(term)}
        affinities = self._structure.affinities
        cast = {name: f"CAST({plain[name]} AS {affinities[name]})" for name in plain if name in affinities}
        compares = words(term.expression) & {"=", "<", ">", "in", "is", "between", "case"}
        rows = [
            ", ".join(f"{value} AS {quote(name)}" for name, value in inputs.items()) or "1"
            for inputs in ([plain, plain | cast] if compares else [plain])
        ]
        values = ", ".join(f"(SELECT {term.expression} FROM (SELECT {row}))" for row in rows)
        return f"({term.expression}) {collation} IN ({values})"

    def _log_replaced(self, other: str) -> list[str]:
        aside = self._log.displaced
        gone = f"({self._is_aside('NEW')} OR NOT {self._exists(self._is_aside(_ROW))})"
        rows = f"FROM {aside} WHERE layout = {self._id} AND {other} AND {gone}"
        once = f"SELECT DISTINCT place, {self._slots} {rows}"
        return [
            f"INSERT INTO {self._log.changes} (layout, op, {self._slots}) "
            f"SELECT {self._id}, {Op.DELETE.value}, {self._slots} FROM ({once})",
            f"DELETE {rows}",
        ]
