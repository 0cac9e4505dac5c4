"""Stands in for the drivers of SQL Server, Oracle and Db2, by translating their statements for a real PostgreSQL.

It proves what the statements do, that sqlglot reads them in their dialect (it has none for Db2), and the few rules
written here. It answers the catalog queries from PostgreSQL's catalog, so those are parsed but never run.
"""

import re
import threading

import ibm_db_dbi
import mssql_python
import oracledb
import psycopg
import sqlglot

from tailrace.drivers import db2, oracle, sqlserver
from tailrace.targets.db2 import dialect as db2_dialect
from tailrace.targets.oracle import dialect as oracle_dialect
from tailrace.targets.sqlserver import dialect as sqlserver_dialect

_TABLE = """(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE nspname = $1 AND relname = $2 AND relkind = 'r')"""
_ANSWERS = {
    "columns": f"""SELECT attname, typname, NOT attnotnull FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                   WHERE attrelid = {_TABLE} AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
    "indexes": f"""SELECT relname, indisunique, EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid), attname
                   FROM pg_index JOIN pg_class c ON c.oid = indexrelid,
                   unnest(indkey) WITH ORDINALITY k (number, place), pg_attribute
                   WHERE indrelid = {_TABLE} AND attrelid = indrelid AND attnum = number ORDER BY 1, place""",
    "extras": f"SELECT 'active' FROM pg_trigger WHERE tgrelid = {_TABLE}",
    "shadows": "SELECT schemaname, tablename FROM pg_tables WHERE tablename LIKE 'tailrace%' AND schemaname !~ '^pg_'",
    "schema": "SELECT 1 FROM pg_namespace WHERE nspname = $1",
}
_HIDDEN = r"«\d+»"
_MOMENT = r"to_char(\1, 'YYYY-MM-DD HH24:MI:SS.US')"
_parsed = set()
_DDL = re.compile(r"(CREATE|ALTER TABLE|DROP|DECLARE)\b")


def _sizes(declared):
    return [int(size) for size in re.findall(r"(?<=[(,])\d+(?=[,) ])", declared)]


class Simulator:
    """`rewrites` apply to a statement whose names and strings are hidden as «number»."""

    sqlglot_dialect = None
    quoted = r"""'(?:[^']|'')*'|"(?:[^"]|"")*\""""
    own_schema = None
    ddl_commits = False

    def __init__(self, database):
        self.database, self.statements = database, []
        self.loses_next_commit_reply = False
        self._domains, self._lock = set(), threading.Lock()
        blank = "(N?'(?:[^']|'')*')"
        self._catalog = {
            kind: re.escape(query)
            .replace(r"\{schema\}", blank.replace("(", "(?P<schema>", 1), 1)
            .replace(r"\{name\}", blank.replace("(", "(?P<name>", 1), 1)
            .replace(r"\{schema\}", blank)
            .replace(r"\{name\}", blank)
            for kind, query in vars(self.catalog).items()
            if query
        }

    def connect(self):
        return _Connection(self)

    def _domain(self, declared):
        """A domain named as the vendor's type, so that the catalog gives that back."""
        with self._lock:
            if declared not in self._domains:
                base = next(
                    re.sub(f"^(?:{old})$", new, declared) for old, new in self.types if re.fullmatch(old, declared)
                )
                self.database.sql(f'CREATE DOMAIN public."{declared}" AS {base}')
                self._domains.add(declared)
        return f'public."{declared}"'

    def unquote(self, token):
        return token

    def check(self, code, tokens):
        """Asserts the vendor's rules."""

    def prelude(self, code):
        return []

    def translate(self, statement, parameters):
        """Statements for PostgreSQL, their parameters, and what to do to each row of the last."""
        tokens = []

        def hide(found):
            tokens.append(self.unquote(found[0]))
            return f"«{len(tokens) - 1}»"

        code = " ".join(re.sub(self.quoted, hide, statement).split())
        if self.sqlglot_dialect and (self.url, code) not in _parsed and not re.match(self.unparsed, code):
            _parsed.add((self.url, code))
            parsed = sqlglot.parse_one(re.sub(r"(?<=[( ]):(\d+)", r":p\1", statement), self.sqlglot_dialect)
            assert not isinstance(parsed, sqlglot.exp.Command), statement
        for kind, pattern in self._catalog.items():
            if found := re.fullmatch(pattern, statement):
                named = {
                    key: text.removeprefix("N")[1:-1].replace("''", "'") for key, text in found.groupdict().items()
                }
                values = [named.get("schema", self.own_schema), named.get("name")][
                    : len(set(re.findall(r"\$\d", _ANSWERS[kind])))
                ]
                return [_ANSWERS[kind]], values, self.column if kind == "columns" else None
        assert not re.search(r"\b(TRUE|FALSE|LIMIT|USING \()|DROP NOT NULL|ADD COLUMN|::", code), statement
        self.check(code, tokens)
        numbers = iter(range(1, 10_000))
        code = re.sub(r"\?|:\d+", lambda _: f"${next(numbers)}", code)
        if _DDL.match(code):
            any_type = "|".join(old for old, _ in self.types)
            code = re.sub(rf"(?<=[\d»] )(?:{any_type})(?![\w(])", lambda found: hide([self._domain(found[0])]), code)
        for old, new in self.rewrites:
            code = re.sub(old, new, code)
        texts = [*self.prelude(code), *filter(None, code.split(";;"))]
        return [re.sub(r"«(\d+)»", lambda found: tokens[int(found[1])], text) for text in texts], parameters, None


class _Connection:
    def __init__(self, simulator):
        self.simulator = simulator
        self.real = simulator.database.connect(autocommit=False, options="-c TimeZone=UTC -c extra_float_digits=3")

    def set_autocommit(self, on):
        self.autocommit = on

    def cursor(self):
        assert self.autocommit is False
        return _Cursor(self)

    def guarded(self, action, *arguments):
        try:
            return action(*arguments)
        except psycopg.Error as error:
            raise self.simulator.error(error.sqlstate or "08006", str(error).partition("\n")[0]) from None

    def commit(self):
        self.guarded(self.real.commit)
        if self.simulator.loses_next_commit_reply:
            self.simulator.loses_next_commit_reply = False
            self.real.close()
            raise self.simulator.error("08006", "the connection was lost")

    def rollback(self):
        self.guarded(self.real.rollback)

    def close(self):
        self.real.close()


class _Cursor:
    def __init__(self, connection):
        self._connection, self._simulator = connection, connection.simulator
        self._real, self._rows = psycopg.RawCursor(connection.real), []
        self.description, self.rowcount = None, -1

    def setinputsizes(self, *sizes):
        pass

    def _run(self, statement, many):
        simulator, real = self._simulator, self._connection.real
        simulator.statements.append(statement)
        texts, parameters, convert = simulator.translate(statement, many[0])
        commits = simulator.ddl_commits and _DDL.match(statement)
        if commits:
            real.commit()
        for text in texts[:-1]:
            self._real.execute(text)
        if texts and len(many) > 1:
            self._real.executemany(texts[-1], many)
        elif texts:
            self._real.execute(texts[-1], parameters or None)
            self.description, self.rowcount = self._real.description, self._real.rowcount
            rows = self._real.fetchall() if self.description else []
            self._rows = [convert(*row) for row in rows] if convert else rows
        if commits:
            real.commit()

    def execute(self, statement, parameters=()):
        self.executemany(statement, [parameters])

    def executemany(self, statement, many):
        if self._simulator.ddl_commits:
            many = [[None if value in ("", b"") else value for value in row] for row in many]
        self._connection.guarded(self._run, statement, many)

    def fetchmany(self, count):
        taken, self._rows = self._rows[:count], self._rows[count:]
        return taken

    def fetchall(self):
        return self.fetchmany(len(self._rows))

    def close(self):
        self._real.close()


class SqlServer(Simulator):
    url, server, catalog = "sqlserver://etl@localhost/shop", sqlserver.Server, sqlserver_dialect.CATALOG
    sqlglot_dialect, unparsed = "tsql", "SAVE TRANSACTION|SET |EXEC sp_rename"
    quoted = r"N?'(?:[^']|'')*'|\[(?:[^\]]|\]\])*\]"
    types = (
        (r"nvarchar\(max\) COLLATE \w+", 'text COLLATE "C"'),
        (r"nvarchar(\(\d+\)) COLLATE \w+", r'varchar\1 COLLATE "C"'),
        (r"varbinary\(\w+\)", "bytea"),
        (r"datetime2\(\d\)", "timestamp"),
        (r"datetimeoffset\(\d\)", "timestamptz"),
        ("uniqueidentifier", "uuid"),
        ("bit", "smallint"),
        (r"(decimal\(\d+,\d+\)|time\(\d\)|bigint|smallint|int|real|float|date)", r"\1"),
    )
    rewrites = (
        (r"^SET .*", ""),
        (r"^SAVE TRANSACTION", "SAVEPOINT"),
        (r"^ROLLBACK TRANSACTION", "ROLLBACK TO"),
        (r"CREATE TABLE #", "CREATE TEMP TABLE "),
        (r"#", "pg_temp."),
        (r"^SELECT TOP (\d+) (.*)", r"SELECT \2 LIMIT \1"),
        (r"^UPDATE t SET (.*?) FROM (\S+ t) JOIN (.*?) ON (.*?) WHERE", r"UPDATE \2 SET \1 FROM \3 WHERE \4 AND"),
        (r"^UPDATE t SET (.*?) FROM (\S+ t)", r"UPDATE \2 SET \1"),
        (r"^DELETE t FROM (\S+ t) JOIN (.*?) ON (.*?) WHERE", r"DELETE FROM \1 USING \2 WHERE \3 AND"),
        (r"^DELETE t FROM", "DELETE FROM"),
        (rf"(ALTER COLUMN {_HIDDEN}) (\S+) NULL$", r"\1 TYPE \2, \1 DROP NOT NULL"),
        (rf"(ALTER COLUMN {_HIDDEN}) ({_HIDDEN}) NOT NULL$", r"\1 TYPE \2"),
        (r"CONVERT\(varbinary\(max\), SUBSTRING\(CAST\((\S+) AS varchar\(max\)\), 3, \d+\), 2\)", r"CAST(\1 AS bytea)"),
        (rf"CONVERT\(varchar\(40\), SWITCHOFFSET\((\S+), {_HIDDEN}\), 121\)", _MOMENT + " || ' +00:00'"),
        (r"CONVERT\(varchar\(40\), (\S+), 121\)", r"CAST(\1 AS text)"),
        (r"CONVERT\(\w+\(\w+\), (\S+)\)", r"\1"),
        (r" COLLATE \w+", ""),
        (r"DATALENGTH", "octet_length"),
        (r"AS nvarchar\(\w+\)", "AS text"),
        (r"CONCAT\((\$\d)", r"CONCAT(CAST(\1 AS text)"),
    )

    def unquote(self, token):
        if token.startswith("["):
            return '"' + token[1:-1].replace("]]", "]").replace('"', '""') + '"'
        return token.removeprefix("N")

    def translate(self, statement, parameters):
        if not statement.startswith("EXEC sp_rename"):
            return super().translate(statement, parameters)
        old, new, *_ = (text[1:-1].replace("''", "'") for text in re.findall(r"'(?:[^']|'')*'", statement))
        schema, table, *column = map(self.unquote, re.findall(r"\[(?:[^\]]|\]\])*\]", old))
        new = '"' + new.replace('"', '""') + '"'
        return [f"ALTER TABLE {schema}.{table} RENAME {''.join(column)} TO {new}"], (), None

    def column(self, name, declared, nullable):
        family, sizes = re.match(r"\w+", declared)[0], _sizes(declared) or [-1]
        length = sizes[0] * (2 if family == "nvarchar" else 1)
        return name, family, length, sizes[0], sizes[-1], nullable, False, declared.partition(" COLLATE ")[2] or None

    def error(self, state, reason):
        kinds = {"23": mssql_python.IntegrityError, "22": mssql_python.DataError, "08": mssql_python.OperationalError}
        return kinds.get(state[:2], mssql_python.ProgrammingError)(reason, reason)


class Oracle(Simulator):
    url, server, catalog = "oracle://etl@localhost/shop", oracle.Server, oracle_dialect.CATALOG
    sqlglot_dialect, unparsed = "oracle", r"ALTER SESSION|SAVEPOINT|ALTER TABLE \S+ MODIFY|.* DROP INDEX$"
    own_schema, ddl_commits = "public", True
    types = (
        (r"NUMBER(\(\d+,\d+\))", r"numeric\1"),
        (r"VARCHAR2\((\d+) CHAR\)", r'varchar(\1) COLLATE "C"'),
        (r"TIMESTAMP\(\d\) WITH TIME ZONE", "timestamptz"),
        (r"TIMESTAMP\(\d\)|DATE", "timestamp"),
        (r"RAW\(\d+\)|BLOB", "bytea"),
        ("CLOB", "text"),
        ("BINARY_FLOAT", "real"),
        ("BINARY_DOUBLE", "float8"),
    )
    rewrites = (
        (r"^ALTER SESSION .*", ""),
        (r"^SET TRANSACTION READ ONLY", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY;;SELECT 1"),
        (r"^SELECT value FROM nls_database_parameters .*", "SELECT 'AL32UTF8'"),
        (r" FROM dual$| PURGE$|(?<=») DROP INDEX$", ""),
        (r"WHEN MATCHED THEN (.*?) WHERE (.*)", r"WHEN MATCHED AND \2 THEN \1"),
        (r"MODIFY \((\S+) NULL\)", r"ALTER \1 DROP NOT NULL"),
        (r"MODIFY \((\S+) (\S+)\)", r"ALTER \1 TYPE \2"),
        (rf"TO_(?:DATE|TIMESTAMP)\((\S+), {_HIDDEN}\)", r"CAST(\1 AS timestamp)"),
        (r"TO_BINARY_\w+\((\S+?)\)", r"CAST(\1 AS float8)"),
        (r"TO_CLOB\(", "text("),
        (r"TO_CHAR\((\S+?»)\)(?= AS v)", _MOMENT),
        (r"TO_CHAR\((s\.c\d+)\)(?= AS v)", _MOMENT),
        (r"TO_CHAR\((?=[^,]*? AS (?!v))", "text("),
        (r"DBMS_LOB.COMPARE\((\S+), (.+?)\) = 0", r"\1 = \2"),
        (r"AS VARCHAR2\((\d+) CHAR\)", r"AS varchar(\1)"),
        (r"AS NUMBER", "AS numeric"),
    )

    def __init__(self, database):
        super().__init__(database)
        self._temporary = {}

    def unquote(self, token):
        return "NULL" if token == "''" else token

    def check(self, code, tokens):
        assert all(len(token.encode()) <= 4002 for token in tokens), "ORA-01704: string literal too long"
        assert not re.search(
            r"VALUES .*\), \(|RELEASE SAVEPOINT|IF EXISTS|MATCHED AND|^UPDATE \S+ t SET [^(]* FROM", code
        )
        if merge := re.match(r"MERGE .* ON \((.*)\) WHEN MATCHED THEN UPDATE SET (.*)", code):
            read, changed = re.findall(r"t\.«(\d+)»", merge[1]), re.findall(r"(?:^|, )«(\d+)» =", merge[2])
            assert not {tokens[int(n)] for n in read} & {tokens[int(n)] for n in changed}, "ORA-38104"

    def translate(self, statement, parameters):
        texts, parameters, convert = super().translate(statement, parameters)
        if found := re.match(r"CREATE GLOBAL TEMPORARY TABLE (\w+) (.*)", texts[-1] if texts else ""):
            if self._temporary.setdefault(found[1], mine := [found[2]]) is not mine:
                raise self.error("42P07", "name is already used by an existing object")
            return [], (), None
        return texts, parameters, convert

    def prelude(self, code):
        found = re.match(r"DELETE FROM (tailrace_stage_\w+)$", code)
        return [f"CREATE TEMP TABLE IF NOT EXISTS {found[1]} {self._temporary[found[1]][0]}"] if found else []

    def column(self, name, declared, nullable):
        sizes = _sizes(declared) or [None]
        family = declared if declared.startswith("TIMESTAMP") else re.match(r"\w+", declared)[0]
        return name, family, sizes[0], sizes[0], sizes[-1], "Y" if nullable else "N", "NO"

    def error(self, state, reason):
        number = {"42P07": 955, "23505": 1, "23502": 1400, "22001": 12899, "08006": 3113}.get(state)
        return oracledb.DatabaseError(f"ORA-{number or (1722 if state.startswith('22') else 904):05}: {reason}")


class Db2(Simulator):
    url, server, catalog = "db2://etl@localhost/shop", db2.Server, db2_dialect.CATALOG
    types = (
        (r"CLOB\(1G\)", 'text COLLATE "C"'),
        (r"BLOB\(1G\)|VARBINARY\(\d+\)", "bytea"),
        (r"TIMESTAMP\(\d+\)", "timestamp"),
        ("DOUBLE", "float8"),
        (r"(VARCHAR\(\d+\)|DECIMAL\(\d+,\d+\)|BIGINT|SMALLINT|INTEGER|REAL|DATE|TIME)", r"\1"),
    )
    rewrites = (
        (r"^SET CURRENT .*| ON ROLLBACK RETAIN CURSORS| FROM sysibm.sysdummy1", ""),
        (
            r"^DECLARE GLOBAL TEMPORARY TABLE (\S+) (.*) WITH REPLACE NOT LOGGED",
            r"DROP TABLE IF EXISTS \1;;CREATE TABLE \1 \2",
        ),
        (r"SESSION\.", "pg_temp."),
        (r"^RENAME TABLE (\S+) TO", r"ALTER TABLE \1 RENAME TO"),
        (rf"^CREATE INDEX {_HIDDEN}\.", "CREATE INDEX "),
        (rf"VARCHAR_FORMAT\((\S+), {_HIDDEN}\)", _MOMENT),
        (r"(?:HASH|HEX)(\()|, 2(\))", r"\1\2"),
        (r"AS CLOB\(1G\)", "AS text"),
        (r"CLOB\((\S+)\)", r"\1"),
    )

    def check(self, code, tokens):
        assert not re.search(r"DROP COLUMN|SET DATA TYPE", code), "SQL0668N: the table now needs a REORG"
        assert all(len(token.encode()) <= 32672 for token in tokens), "SQL0102N: the string constant is too long"

    def column(self, name, declared, nullable):
        family, sizes = re.match(r"\w+", declared)[0], _sizes(declared) or [0]
        length = 11 if family == "TIMESTAMP" else sizes[0]
        return name, family, length, sizes[-1], 1208 * (family in ("VARCHAR", "CLOB")), "NY"[nullable], " ", "N"

    def error(self, state, reason):
        return ibm_db_dbi.Error(f"[IBM][CLI Driver] {reason} SQLSTATE={state}")
