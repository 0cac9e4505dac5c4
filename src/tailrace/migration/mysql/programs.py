"""Copies sequences, routines, views, triggers and events from one MySQL or MariaDB database to another."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing

from tailrace.drivers.mysql.connection import Connection, error_code, literal, quote
from tailrace.migration.contract import Left, Moved
from tailrace.migration.mysql.database import Database, Program, ProgramText
from tailrace.migration.mysql.made import Made
from tailrace.migration.mysql.spelling import Spelling
from tailrace.model.errors import TailraceError, Transient
from tailrace.sources.mysql.ddl.tokens import located_tokens, tokens, unquoted

_OWNER = ""
_MAY_NOT_SET_DEFINER = 1227
_NO_SUCH_DEFINER = 1449
_AFTER_DEFINER = ("SQL", "VIEW", "TRIGGER", "FUNCTION", "PROCEDURE", "EVENT", "PACKAGE", "AGGREGATE")
_UNKNOWN_TO_MYSQL = ("NO_AUTO_CREATE_USER",)


def withheld(
    texts: Mapping[Program, ProgramText], tables: Mapping[str, Moved], all_tables: Collection[str]
) -> dict[Program, str]:
    """Says why each program that cannot follow cannot. It goes by the names in a text, so it errs towards leaving."""
    names = {program: _names_in(text) for program, text in texts.items()}
    reasons = {}
    for program, named in names.items():
        for table in sorted(table for table in all_tables if table.casefold() in named):
            moved = tables.get(table)
            if moved is None or moved.name.name != table:
                reasons[program] = f"it names table {table}, which the task does not copy under that name"
                continue
            for column in sorted(set(moved.table.layout) - set(moved.intact)):
                if column.casefold() in named:
                    reasons[program] = f"it names column {column} of {table}, which does not arrive as it is"
    waiting = list(reasons)
    while waiting:
        gone = waiting.pop()
        for program, named in names.items():
            if program not in reasons and not gone.table and gone.name.casefold() in named:
                reasons[program] = f"it needs {gone.label}"
                waiting.append(program)
    return reasons


def _names_in(text: ProgramText) -> set[str]:
    """The server keeps the text of a routine as it was typed, with names in any case and any quotes."""
    return {unquoted(word).casefold() for word in tokens(text.statement, _has_escapes(text)) if word[0] != "'"}


def _has_escapes(text: ProgramText) -> bool:
    return "NO_BACKSLASH_ESCAPES" not in text.settings.get("sql_mode", "")


def drop_triggers(target: Database, made: Made, spared: Collection[Program]) -> None:
    ours = made.of(_OWNER)
    for program in target.programs():
        if program.kind == "trigger" and program.label in ours and program not in spared:
            target.run(f"DROP TRIGGER {quote(program.name)}")


class ProgramCopier:
    def __init__(self, source: Database, target: Database, made: Made, spelling: Spelling) -> None:
        self._source = source
        self._target = target
        self._made = made
        self._spelling = spelling
        self._is_alike = source.engine == target.engine
        self._lost_definers: set[str] = set()

    def read(self, tables: Mapping[str, Moved]) -> tuple[dict[Program, ProgramText], list[Left]]:
        """Returns the programs that can follow these tables, and the others."""
        texts = {}
        left = []
        for program in self._source.programs():
            try:
                texts[program] = self._source.text(program)
            except Transient:
                raise
            except TailraceError as error:
                left.append(Left(program.label, error.message, failed=True))
        for program, why in withheld(texts, tables, self._source.table_names()).items():
            left.append(Left(program.label, why))
            del texts[program]
        return texts, left

    def add_sequences(self) -> None:
        """A column's default may need one. The cutover reports those that fail."""
        present = self._target.programs()
        for program in self._source.programs():
            if program.kind == "sequence" and program not in present:
                text = self._source.text(program)
                self._create(program, text, text.statement)

    def copy(self, tables: Mapping[str, Moved]) -> list[Left]:
        texts, left = self.read(tables)
        versions = {program.label: _version(program, texts) for program in texts}
        outdated = self._made.outdated(_OWNER, versions)
        present = set()
        for program in self._target.programs():
            if program.label in outdated:
                self._target.run(f"DROP {program.kind.upper()} IF EXISTS {quote(program.name)}")
            else:
                present.add(program.label)
        self._made.remove(_OWNER, outdated)
        ours = self._made.of(_OWNER)
        for label in sorted(present & versions.keys() - ours.keys()):
            left.append(Left(label, "the target has one of its own by that name"))
        left += self._create_all([program for program in texts if program.label not in present], texts, versions)
        for program, text in texts.items():
            if program.kind == "event" and text.statement != _disabled(text):
                fix = f"ALTER EVENT {quote(program.name)} ENABLE"
                left.append(Left(f"the schedule of {program.label}", f"it is made disabled; when it should run: {fix}"))
        why = "the target lacks that account or may not name it, so the task's account stands in for it"
        return left + [Left(f"definer {definer}", why) for definer in sorted(self._lost_definers)]

    def _create_all(
        self, programs: Sequence[Program], texts: Mapping[Program, ProgramText], versions: Mapping[str, str]
    ) -> list[Left]:
        """A view may need another, so those that fail are tried again for as long as any succeeds."""
        while True:
            failures = {program: self._create(program, texts[program], versions[program.label]) for program in programs}
            failed = [program for program in programs if failures[program]]
            if len(failed) == len(programs):
                return [Left(program.label, failures[program], failed=self._is_alike) for program in failed]
            programs = failed

    def _create(self, program: Program, text: ProgramText, version: str) -> str:
        """Returns why it could not."""
        self._made.add(_OWNER, {program.label: version})
        statement = _disabled(text) if program.kind == "event" else text.statement
        statement = self._spelling.respelled(statement, _has_escapes(text))
        try:
            with self._target.connected() as connection, closing(connection):
                self._set(connection, text.settings)
                self._create_with_definer(connection, program, statement)
        except Transient:
            raise
        except TailraceError as error:
            self._made.remove(_OWNER, [program.label])
            return error.message
        return ""

    def _set(self, connection: Connection, settings: Mapping[str, str]) -> None:
        values = dict(settings)
        if "collation_connection" in values:
            values["collation_connection"] = self._spelling.collation(values["collation_connection"])
        if "sql_mode" in values and self._target.engine == "mysql":
            modes = values["sql_mode"].split(",")
            values["sql_mode"] = ",".join(mode for mode in modes if mode not in _UNKNOWN_TO_MYSQL)
        if values:
            connection.run("SET " + ", ".join(f"SESSION {name} = {literal(value)}" for name, value in values.items()))

    def _create_with_definer(self, connection: Connection, program: Program, statement: str) -> None:
        """The server takes a definer that does not exist, with only a note, and the program then fails when it runs."""
        start, end = _definer_span(statement)
        try:
            connection.run(statement)
            if all(code != _NO_SUCH_DEFINER for _, code, _ in connection.run("SHOW WARNINGS")):
                return
            connection.run(f"DROP {program.kind.upper()} {quote(program.name)}")
        except connection.Error as error:
            if error_code(error) not in (_MAY_NOT_SET_DEFINER, _NO_SUCH_DEFINER):
                raise
        connection.run(statement[:start] + statement[end:])
        self._lost_definers.add(statement[start:end].partition("=")[2].strip())


def _version(program: Program, texts: Mapping[Program, ProgramText]) -> str:
    """A table's triggers fire in the order in which they were made, so a change to one renews them all."""
    if program.kind == "sequence":
        return texts[program].statement
    together = [other for other in texts if other.table == program.table] if program.table else [program]
    return repr([texts[other] for other in together])


def _definer_span(statement: str) -> tuple[int, int]:
    start = None
    for at, word in located_tokens(statement):
        if word.upper() in _AFTER_DEFINER:
            return (at, at) if start is None else (start, at)
        if word == "DEFINER":
            start = at
    return 0, 0


def _disabled(event: ProgramText) -> str:
    """An event would write to the target while the application is still on the source."""
    for at, word in located_tokens(event.statement, _has_escapes(event)):
        if word == "ENABLE":
            return f"{event.statement[:at]}DISABLE{event.statement[at + len(word) :]}"
        if word == "DO":
            break
    return event.statement
