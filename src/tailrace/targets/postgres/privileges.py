"""What the server or the role keeps a task from doing."""

from collections.abc import Sequence
from typing import Any

import psycopg

from tailrace.drivers.postgres.connection import Connection, quote, readable
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem
from tailrace.model.schema import TableName
from tailrace.targets.postgres.types import definitions
from tailrace.targets.sql.dialect import Stored

_SERVER = """
SELECT quote_ident(current_user), quote_ident(current_database()), current_setting('transaction_read_only')::bool,
       has_database_privilege(current_database(), 'CREATE')
"""
_SCHEMAS = """
SELECT nspname, has_schema_privilege(oid, 'USAGE'), has_schema_privilege(oid, 'CREATE')
FROM pg_namespace WHERE nspname = ANY (%s)
"""
_TABLES = """
SELECT nspname, relname, row_security_active(c.oid), (
    SELECT bool_and(has_table_privilege(c.oid, verb)) FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) verb),
    c.relkind IN ('r', 'p')
FROM unnest(%s::text[], %s::text[]) wanted (schema, name)
JOIN pg_namespace n ON nspname = wanted.schema::name
JOIN pg_class c ON relnamespace = n.oid AND relname = wanted.name::name
"""
_GRANT = "Have the DBA run:"


def problems(
    connection: Connection, tables: Sequence[tuple[Destination, Stored | None]], control: TableName, controlled: bool
) -> list[Problem]:
    """`controlled` says that the control tables exist."""
    ((role, database, read_only, may_create),) = connection.execute(_SERVER).fetchall()
    if read_only:
        return [Problem("The target is read-only.", "Point its URL at the primary, as a role that may write.")]
    exists = {table.name: stored is not None for table, stored in tables} | {control: controlled}
    names = [[name.schema for name in exists], [name.name for name in exists]]
    schemas = {row[0]: row[1:] for row in connection.execute(_SCHEMAS, names[:1])}
    rights: dict[tuple[Any, ...], tuple[Any, ...]] = {row[:2]: row[2:] for row in connection.execute(_TABLES, names)}
    found = []
    for name, present in exists.items():
        where = None if name == control else str(name)
        schema = quote(name.schema)
        usable, creatable = schemas.get(name.schema, (may_create, may_create))
        if not usable or not (present or creatable):
            grant = f"USAGE, CREATE ON SCHEMA {schema}" if name.schema in schemas else f"CREATE ON DATABASE {database}"
            message = f"The target's role {role} may not {'reach' if present else 'create'} {name}."
            found.append(Problem(message, _GRANT, (f"GRANT {grant} TO {role};",), where))
        elif name in rights and not rights[name][2]:
            found.append(Problem(f"{name} on the target is not a table.", "Choose another name with `as`.", (), where))
        elif present and not rights[name][1]:
            on = readable(name) if where else f"ALL TABLES IN SCHEMA {schema}"
            statement = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {on} TO {role};"
            found.append(Problem(f"The target's role {role} may not write {name}.", _GRANT, (statement,), where))
        elif present and rights[name][0]:
            message = f"Row-level security on the target hides rows of {name} from {role}."
            found.append(Problem(message, _GRANT, (f"ALTER ROLE {role} BYPASSRLS;",), where))
    noisy = [table.name for table, stored in tables if stored and stored.triggers]
    found += silencing_problems(connection, noisy)
    return found + _extension_problems(connection, [table for table, _ in tables])


def silencing_problems(connection: Connection, noisy: Sequence[TableName]) -> list[Problem]:
    """`noisy` have triggers, rules or foreign keys. A refusal ends the open transaction, if there is one."""
    if not noisy:
        return []
    ((role,),) = connection.execute("SELECT quote_ident(current_user)").fetchall()
    if may_silence(connection):
        return []
    if connection.info.server_version >= 150000:
        statement = f"GRANT SET ON PARAMETER session_replication_role TO {role};"
    else:
        statement = f"ALTER ROLE {role} SUPERUSER;"
    reason = f"has triggers, rules or foreign keys on the target, and {role} may not set session_replication_role"
    return [Problem(f"{name} {reason} to silence them.", _GRANT, (statement,), str(name)) for name in noisy]


def may_silence(connection: Connection) -> bool:
    """A refusal ends the open transaction, if there is one."""
    try:
        connection.execute("SELECT set_config('session_replication_role', 'replica', true)")
    except psycopg.errors.InsufficientPrivilege:
        return False
    return True


def _extension_problems(connection: Connection, tables: Sequence[Destination]) -> list[Problem]:
    needs = {
        (str(table.name), definition.name)
        for table in tables
        for column in table.columns
        for definition in definitions(column.type)
        if definition.form == "extension"
    }
    available = {name for (name,) in connection.execute("SELECT name FROM pg_available_extensions")} if needs else ()
    fix = "Install it on the target's server, or `cast` its columns to text."
    return [
        Problem(f"{table} needs the extension {name}, which the target lacks.", fix, table=table)
        for table, name in sorted(needs)
        if name not in available
    ]
