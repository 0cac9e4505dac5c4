"""`copy_schema` from MySQL or MariaDB to either, by the source's own `SHOW CREATE`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

from tailrace.migration.contract import Left, Moved, SchemaCopy
from tailrace.migration.mysql.application import MySQLApplication
from tailrace.migration.mysql.database import Database, Program
from tailrace.migration.mysql.dependants import UNREADABLE, as_warnings, departed
from tailrace.migration.mysql.layout import Layout, Planner
from tailrace.migration.mysql.made import Made
from tailrace.migration.mysql.programs import ProgramCopier, drop_triggers
from tailrace.migration.mysql.spelling import Spelling
from tailrace.migration.mysql.tables import TargetTable
from tailrace.model.errors import Problem
from tailrace.model.schema import TableName
from tailrace.targets.mysql.session import SETTINGS
from tailrace.targets.mysql.types import Types

_TO_CREATE = {
    "view": ("CREATE VIEW",),
    "function": ("CREATE ROUTINE", "ALTER ROUTINE", "EXECUTE"),
    "procedure": ("CREATE ROUTINE", "ALTER ROUTINE", "EXECUTE"),
    "trigger": ("TRIGGER",),
    "event": ("EVENT",),
}
_COLLATIONS = "SELECT * FROM information_schema.collation_character_set_applicability"


class MySQLSchemaCopy(SchemaCopy):
    def __init__(self, source_url: str, target_url: str, task: str) -> None:
        self._source = Database(source_url, "source")
        self._target = Database(target_url, "target", **SETTINGS)
        self._made = Made(MySQLApplication(target_url, "target", task))
        self._built: dict[str, Layout] = {}
        """`after_load` has done what it can for these."""
        self._before_cutover: list[Program] | None = None

    @cached_property
    def _types(self) -> Types:
        # Newer MariaDB servers give the full name of a collation in a third column.
        rows = self._target.run(_COLLATIONS)
        collations = frozenset(name for row in rows for name in (row[0], *row[2:3]))
        return Types(self._target.engine, self._target.version, collations)

    def _spelling(self) -> Spelling:
        source = self._source
        tables = source.table_names()
        namesake = source.definition(source.name) if source.name in tables else None
        objects = tables | {program.name for program in source.programs()}
        columns = namesake.columns if namesake else ()
        return Spelling(self._types, source.engine, source.name, self._target.name, objects, columns)

    def _tables(self, tables: Sequence[Moved], chosen: Sequence[Moved]) -> dict[TableName, TargetTable]:
        """Leaves out those of the `chosen` whose definition cannot be read."""
        by_name = self._source.own(tables)
        spelling = self._spelling()
        is_alike = self._source.engine == self._target.engine
        found = {}
        for moved in self._source.own(chosen).values():
            if definition := self._source.definition(moved.table.name.name):
                layout = Planner(moved, definition, by_name, spelling).layout()
                found[moved.name] = TargetTable(layout, self._target, self._made, is_alike)
        return found

    def _copier(self) -> ProgramCopier:
        return ProgramCopier(self._source, self._target, self._made, self._spelling())

    def check(self, tables: Sequence[Moved]) -> list[Problem]:
        if strangers := self._source.strangers(tables):
            return strangers
        problems = self._source.unreadable(tables)
        if blindness := self._source.blindness():
            problems.append(blindness)
        texts, left = self._copier().read(self._source.own(tables))
        kinds = _TO_CREATE.keys() if blindness else {program.kind for program in texts}
        problems += [replace(problem, target="target") for problem in self._target_problems(kinds)]
        left += [each for table in self._tables(tables, tables).values() for each in table.layout.left]
        return problems + as_warnings([each for each in left if not each.failed])

    def _target_problems(self, kinds: Collection[str]) -> list[Problem]:
        grants = self._target.grants()
        needed = [privilege for kind in _TO_CREATE if kind in kinds for privilege in _TO_CREATE[kind]]
        if self._target.engine == "mysql":
            needed.append("REFERENCES")
        problems = []
        if lacking := grants.lacking(*dict.fromkeys(needed)):
            message = f"{grants.account} may not make all of the source's schema on the target."
            problems.append(Problem(message, "`copy_schema` needs:", (grants.statement(lacking),)))
        ((distrusts,),) = self._target.run("SELECT @@log_bin AND NOT @@log_bin_trust_function_creators")
        if distrusts and not grants.has_everywhere("SUPER") and not {"function", "trigger"}.isdisjoint(kinds):
            message = "The target keeps a binlog, so it lets only an account with SUPER make triggers and functions."
            statements = ("SET GLOBAL log_bin_trust_function_creators = 1;",)
            problems.append(Problem(message, "Run this, or set it in the server's parameters:", statements))
        return problems

    def before_load(self, tables: Sequence[Moved], loading: Collection[TableName]) -> list[Problem]:
        self._copier().add_sequences()
        owned = {moved.name for moved in tables if moved.owned}
        for name, table in self._tables(tables, [moved for moved in tables if moved.name in loading]).items():
            table.create(name in owned)
        return []

    def make_way(self, tables: Sequence[Moved]) -> bool:
        changes = [table.make_way() for table in self._tables(tables, tables).values()]
        if any(changes):
            self._built = {}
        return any(changes)

    def after_load(self, tables: Sequence[Moved], catch_up: Callable[[], None]) -> None:
        streaming = self._tables(tables, [moved for moved in tables if moved.streaming]).values()
        due = [table for table in streaming if self._built.get(table.layout.name) != table.layout]
        if any(table.missing_indexes() for table in due):
            catch_up()
        for table in due:
            table.make_way()
            if indexes := table.missing_indexes():
                table.build(indexes)
            self._built[table.layout.name] = table.layout

    def cutover(self, tables: Sequence[Moved]) -> list[Left]:
        self._before_cutover = self._target.programs()
        copier = self._copier()
        copier.add_sequences()
        found = self._tables(tables, tables)
        left = [Left(f"table {m.table.name}", UNREADABLE, failed=True) for m in tables if m.name not in found]
        for table in found.values():
            table.make_way()
        for table in found.values():
            left += table.layout.left + table.finish()
        for table in found.values():
            left += table.add_foreign_keys()
        others = sorted(self._target.table_names() - {moved.name.name for moved in tables})
        left += [departed(name) for name in others if self._made.has_table(name)]
        if blindness := self._source.blindness():
            left.append(Left("views, triggers, routines and events", str(blindness), failed=True))
        return left + copier.copy(self._source.own(tables))

    def reopen(self) -> None:
        # The application may be relying on what an earlier cutover has made.
        if self._before_cutover is not None:
            drop_triggers(self._target, self._made, spared=self._before_cutover)

    def close(self) -> None:
        self._source.close()
        self._target.close()
        self._made.close()
