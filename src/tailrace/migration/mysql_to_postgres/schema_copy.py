"""The phases of `copy_schema` from MySQL or MariaDB to PostgreSQL."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from tailrace.drivers.mysql import connection as mysql
from tailrace.drivers.pool import Pool
from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Server, quote
from tailrace.migration.contract import Left, Moved, SchemaCopy
from tailrace.migration.mysql.database import Database
from tailrace.migration.mysql.dependants import UNREADABLE, as_warnings, departed
from tailrace.migration.mysql.made import Made
from tailrace.migration.mysql_to_postgres.tables import LOCK_TIMEOUT, TargetTable
from tailrace.migration.mysql_to_postgres.translation import Constraint, Translated, Translator
from tailrace.migration.postgres.application import PostgresApplication
from tailrace.model.errors import Problem, TableError
from tailrace.model.schema import TableName
from tailrace.targets.postgres.privileges import silencing_problems

_TABLES = """
SELECT nspname, relname, ARRAY(SELECT conname::text FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f')
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'r' AND nspname = ANY (%s) ORDER BY 1, 2
"""
_FOREIGN_KEYS = ("foreign key",)
_OTHERS = ("unique index", "index", "check")


class MySQLToPostgresSchemaCopy(SchemaCopy):
    def __init__(self, source_url: str, target_url: str, task: str) -> None:
        self._source = Database(source_url, "source")
        self._target = Server(target_url, "target", search_path="", lock_timeout=LOCK_TIMEOUT)
        self._pool = Pool(self._target.connect)
        self._made = Made(PostgresApplication(target_url, "target", task))
        self._tried: set[tuple[TableName, Constraint]] = set()
        """`after_load` tries each once, and leaves what fails to the cutover."""
        self._cut_over: Sequence[Moved] = ()
        self._new_keys: dict[TableName, list[Constraint]] = {}
        """This cutover has added these foreign keys. The application may be relying on those of an earlier one."""

    def _translate(self, tables: Sequence[Moved]) -> list[Translated]:
        own = self._source.own(tables)
        definitions = {name: definition for name in own if (definition := self._source.definition(name))}
        return Translator(own, definitions).translate()

    @contextmanager
    def _opened(self, tables: Sequence[Moved]) -> Iterator[list[TargetTable]]:
        translated = self._translate(tables)
        with self._pool.lend() as connection, self._target.errors():
            yield [TargetTable(each, self._target, connection, self._made) for each in translated]

    def _streams_under_foreign_keys(self) -> bool:
        """The task has to silence them, which takes a privilege."""
        with self._pool.lend() as connection, self._target.errors():
            return not silencing_problems(connection, [TableName("", "")])

    def check(self, tables: Sequence[Moved]) -> list[Problem]:
        if strangers := self._source.strangers(tables):
            return strangers
        left = [each for translated in self._translate(tables) for each in translated.left]
        return self._source.unreadable(tables) + as_warnings(left + self._left_of_database(tables))

    def _left_of_database(self, tables: Sequence[Moved]) -> list[Left]:
        programs = [program for program in self._source.programs() if program.kind != "sequence"]
        left = [Left(program.label, "it is written in MySQL's SQL") for program in programs]
        if lacking := self._source.grants().lacking("TRIGGER", "EVENT", "EXECUTE"):
            why = f"the source's account lacks {', '.join(lacking)}, so it may not be shown them all"
            left.append(Left("any other triggers, events and routines", why))
        types = [column.type for moved in tables for column in moved.shape.destination.columns]
        if any(type_.ignores_case for type_ in types):
            left.append(Left("collations that ignore case", "PostgreSQL tells a from A, and sorts by its own rules"))
        if any("unsigned" in str(type_) for type_ in types):
            left.append(Left("UNSIGNED", "such columns take negative numbers on the target"))
        return left

    def before_load(self, tables: Sequence[Moved], loading: Collection[TableName]) -> list[Problem]:
        with self._opened(tables) as opened:
            for table in opened:
                if table.translated.moved.name not in loading:
                    continue
                table.drop_if_outgrown()
                if not table.exists():
                    table.create(self._unfit_columns(table.translated))
        return []

    def _unfit_columns(self, translated: Translated) -> list[str]:
        """Reads the table once, for a flag with other values than 0 and 1, or an ENUM with its error value."""
        moved = translated.moved
        tests = {"boolean": "{} NOT IN (0, 1)", "enum": "{} + 0 = 0"}
        conditions = {}
        for name, new_name in moved.shape.plain.items():
            retyping = translated.retypings.get(new_name)
            if retyping and retyping.name in tests:
                conditions[new_name] = f"max({tests[retyping.name].format(mysql.quote(name))})"
        if not conditions:
            return []
        try:
            (found,) = self._source.run(
                f"SELECT {', '.join(conditions.values())} FROM {mysql.quote(*moved.table.name)}"
            )
        except TableError:
            # The table has just been altered. The cutover gives its columns their types.
            return list(conditions)
        return [name for name, is_unfit in zip(conditions, found, strict=True) if is_unfit]

    def make_way(self, tables: Sequence[Moved]) -> bool:
        self._release_departed(tables)
        with self._opened(tables) as opened:
            return self._make_way(opened)

    def _release_departed(self, tables: Sequence[Moved]) -> list[TableName]:
        """Returns the copies that no longer follow a table. Their foreign keys would hold other tables' rows."""
        present = {moved.name for moved in tables}
        found = []
        with self._pool.lend() as connection, self._target.errors():
            schemas = list({name.schema for name in present})
            for schema, table, keys in connection.execute(_TABLES, [schemas]).fetchall():
                name = TableName(schema, table)
                if name in present or not self._made.has_table(str(name)):
                    continue
                found.append(name)
                for key in keys:
                    if f"foreign key {key}" in self._made.of(str(name)):
                        run(connection, f"ALTER TABLE {quote(*name)} DROP CONSTRAINT {quote(key)}")
        return found

    def _make_way(self, tables: Sequence[TargetTable]) -> bool:
        # A foreign key needs the unique index of its parent for as long as it lasts.
        changes = [table.drop_outdated(kinds) for kinds in (_FOREIGN_KEYS, _OTHERS) for table in tables]
        changes += [table.follow_types() for table in tables]
        if any(changes):
            self._tried = set()
        return any(changes)

    def after_load(self, tables: Sequence[Moved], catch_up: Callable[[], None]) -> None:
        phases = [_OTHERS, _FOREIGN_KEYS] if self._streams_under_foreign_keys() else [_OTHERS]
        with self._opened(tables) as opened:
            streaming = [table for table in opened if table.translated.moved.streaming]
            due = [(table, each) for kinds in phases for table in streaming for each in table.missing(kinds)]
            due = [(table, each) for table, each in due if (table.translated.moved.name, each) not in self._tried]
            if due:
                catch_up()
            for table, constraint in due:
                table.build(constraint)
                self._tried.add((table.translated.moved.name, constraint))

    def cutover(self, tables: Sequence[Moved]) -> list[Left]:
        self._cut_over = tables
        left = self._add_sequences({moved.name.schema for moved in tables})
        left += [departed(str(name)) for name in self._release_departed(tables)]
        with self._opened(tables) as opened:
            self._make_way(opened)
            for table in opened:
                self._new_keys[table.translated.moved.name] = table.absent_foreign_keys()
                table.finish_columns()
                table.tidy()
            for kinds in (_OTHERS, _FOREIGN_KEYS):
                for table in opened:
                    for constraint in table.missing(kinds):
                        table.build(constraint)
        read = {table.translated.moved.name for table in opened}
        left += [
            Left(f"table {moved.table.name}", UNREADABLE, failed=True) for moved in tables if moved.name not in read
        ]
        for table in opened:
            left += table.left + table.translated.left
        return left + self._left_of_database(tables)

    def _add_sequences(self, schemas: Collection[str]) -> list[Left]:
        """Makes MariaDB's, beside the tables."""
        left = []
        for program in self._source.programs():
            if program.kind != "sequence":
                continue
            facts = "increment, minimum_value, maximum_value, start_value, cycle_option"
            try:
                ((step, lowest, highest, start, cycles),) = self._source.run(
                    f"SELECT {facts} FROM {mysql.quote(program.name)}"
                )
                options = f"INCREMENT {step or 1} MINVALUE {lowest} MAXVALUE {highest} START {start}"
                options += " CYCLE" if cycles else ""
                with self._pool.lend() as connection, self._target.errors():
                    for schema in schemas:
                        run(connection, f"CREATE SEQUENCE IF NOT EXISTS {quote(schema, program.name)} {options}")
            except TableError as error:
                left.append(Left(program.label, error.message, failed=True))
        return left

    def reopen(self) -> None:
        if not self._streams_under_foreign_keys():
            with self._opened(self._cut_over) as opened:
                for table in opened:
                    for key in self._new_keys.get(table.translated.moved.name, ()):
                        table.drop(key)

    def close(self) -> None:
        self._source.close()
        self._target.interrupt()
        self._pool.close()
        self._made.close()
