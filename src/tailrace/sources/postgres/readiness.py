"""What the server and its tables still lack, with the statements that mend it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tailrace.drivers.postgres.connection import Connection, quote, readable
from tailrace.model.errors import Problem
from tailrace.model.schema import Table
from tailrace.model.source import Need
from tailrace.sources.postgres.catalog import STORED_GENERATED_IS_LOGGED
from tailrace.sources.postgres.column_lists import breaks_updates, column_list, column_list_problems
from tailrace.sources.postgres.money import money_problems
from tailrace.sources.postgres.new_partitions import may_create_trigger, tables_at_risk, trigger_statements
from tailrace.sources.postgres.standby import is_standby, standby_problems

_ON_PRIMARY = "Run this on the primary:"
_SERVER = """
SELECT current_setting('wal_level'), pg_is_in_recovery(), current_database(),
       (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user)
           OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'member')),
       current_setting('max_replication_slots')::int, current_setting('max_wal_senders')::int,
       (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> %(name)s AND NOT temporary),
       has_database_privilege(current_database(), 'CREATE'),
       (SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND pubviaroot AND NOT puballtables
        FROM pg_publication WHERE pubname = %(name)s)
"""
_TABLES = """
SELECT c.oid::text, has_schema_privilege(relnamespace, 'USAGE'), row_security_active(c.oid),
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
             AND NOT has_column_privilege(c.oid, attnum, 'SELECT')),
       pg_has_role(relowner, 'USAGE') AND coalesce(
           (SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %(name)s), true),
       EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
               WHERE pubname = %(name)s AND prrelid = c.oid AND to_jsonb(r) ->> 'prqual' IS NOT NULL)
FROM pg_class c WHERE c.oid = ANY (%(tables)s::oid[])
"""
_LACKS_IDENTITY = """
SELECT FROM unnest(%s::oid[]) root,
    LATERAL (SELECT root UNION SELECT relid FROM pg_partition_tree(root)) tree (oid) JOIN pg_class c USING (oid)
WHERE relkind = 'r' AND relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
       AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
"""


def lacks_identity(connection: Connection, tables: Sequence[Table]) -> bool:
    """Whether publishing them now would make updates fail. The caller has locked them and their partitions."""
    return connection.execute(_LACKS_IDENTITY, [[table.id for table in tables]]).rowcount > 0


def publication_options(connection: Connection) -> str:
    options = "publish = 'insert, update, delete, truncate', publish_via_partition_root = true"
    logs_stored = connection.info.server_version >= STORED_GENERATED_IS_LOGGED
    return f"{options}, publish_generated_columns = stored" if logs_stored else options


def server_problems(connection: Connection, name: str) -> Iterator[Problem]:
    version = connection.info.server_version // 10000
    user = connection.info.user
    if version < 14:
        yield Problem(f"The source is PostgreSQL {version}.", "Tailrace needs 14 or later.")
        return
    level, standby, database, replicates, slots, senders, taken, creates, publication = connection.execute(
        _SERVER, {"name": name}
    ).fetchall()[0]
    restart = "Run this, then restart the server:"
    if standby:
        yield from standby_problems(connection)
    if level != "logical":
        yield Problem(
            f"The source's wal_level is {level}, not logical.", restart, ("ALTER SYSTEM SET wal_level = logical;",)
        )
    if slots < taken + 2:
        statements = (f"ALTER SYSTEM SET max_replication_slots = {taken + 10};",)
        yield Problem("A task needs one free replication slot, and another during loads.", restart, statements)
    if senders < (least := 4 if standby else 2):
        yield Problem(f"A task needs {least} WAL senders.", restart, ("ALTER SYSTEM SET max_wal_senders = 10;",))
    if not replicates:
        yield Problem(f"Role {user} may not read the log.", "", (f"ALTER ROLE {quote(user)} REPLICATION;",))
    if publication is None and (standby or not creates):
        statements = (f"CREATE PUBLICATION {name} WITH ({publication_options(connection)});",)
        if standby:
            yield Problem("The task cannot create its publication on a standby.", _ON_PRIMARY, statements)
        else:
            yield Problem(f"Role {user} may not create a publication in {database}.", "", statements)
    if publication is False:
        statements = (f"ALTER PUBLICATION {name} SET ({publication_options(connection)});",)
        yield Problem(f"Publication {name} does not carry every change of just the task's tables.", "", statements)


def table_problems(connection: Connection, name: str, needs: Sequence[Need]) -> Iterator[Problem]:
    user = quote(connection.info.user)
    found = {
        oid: rest for oid, *rest in connection.execute(_TABLES, {"name": name, "tables": [n.table.id for n in needs]})
    }
    standby = is_standby(connection)
    at_risk = set() if may_create_trigger(connection) and not standby else tables_at_risk(connection, name, list(found))
    yield from money_problems(connection, needs)
    for need in needs:
        if need.table.id not in found:
            continue
        uses_schema, hidden, unreadable, publishes, narrowed = found[need.table.id]
        table = str(need.table.name)
        sql = readable(need.table.name)
        # The identity comes first: publishing a table without one makes its updates fail.
        unfit = list(_logging_problems(connection, name, need))
        for problem in unfit:
            yield replace(problem, fix=_ON_PRIMARY, automatic=False) if standby and problem.automatic else problem
        if need.table.id in at_risk:
            message = (
                f"{table} is partitioned and has no primary key that identifies its rows, "
                "so once it is published, updates and deletes would fail in each new partition."
            )
            fix = "Add a primary key that is not deferrable, list it under `exclude`, or have a superuser run:"
            yield Problem(message, fix, trigger_statements(name), table)
        if not uses_schema or set(unreadable) & set(need.columns):
            schema = () if uses_schema else (f"GRANT USAGE ON SCHEMA {quote(need.table.name.schema)} TO {user};",)
            # The grant opens no column that the task leaves at home.
            is_partial = set(need.columns) != set(need.table.layout)
            columns = f" ({', '.join(map(quote, need.columns))})" if is_partial else ""
            grant = f"GRANT SELECT{columns} ON {sql} TO {user};"
            yield Problem(f"Role {user} may not read {table}.", "", (*schema, grant), table)
        if hidden:
            yield Problem(f"Row-level security hides rows of {table}.", "", (f"ALTER ROLE {user} BYPASSRLS;",), table)
        if narrowed:
            statements = (f"ALTER PUBLICATION {name} DROP TABLE {sql};",)
            yield Problem(f"Publication {name} leaves out rows of {table}.", "", statements, table)
        mendable = all(problem.statements for problem in unfit)
        if (standby or not publishes) and not need.table.fingerprint["publication"] and mendable:
            statements = (f"ALTER PUBLICATION {name} ADD TABLE ONLY {sql};",)
            if standby:
                yield Problem(f"The task cannot publish {table} on a standby.", _ON_PRIMARY, statements, table)
            else:
                yield Problem(f"Role {user} may not publish {table}; its owner can.", "", statements, table)


def _logging_problems(connection: Connection, publication: str, need: Need) -> Iterator[Problem]:
    table = need.table
    name = str(need.table.name)
    facts = need.table.fingerprint
    leaves = facts["leaves"].values()
    if not table.columns or not all(leaf["logged"] for leaf in leaves):
        reason = "is unlogged, or has an unlogged or foreign partition" if table.columns else "has no columns"
        yield Problem(f"{name} {reason}.", "Alter it, or list it under `exclude`.", table=name)
        return
    if column_list(table):
        yield from column_list_problems(publication, need)
        if need.whole_before or breaks_updates(table):
            return
    wanting = [leaf["name"] for leaf in leaves if leaf["identity"] != "f"] if table.parts else []
    wanting = [readable(table.name), *wanting] if facts["identity"] != "f" else wanting
    statements = tuple(f"ALTER TABLE {relation} REPLICA IDENTITY FULL;" for relation in wanting)
    fix = "Run this, or set `prepare: auto` on the source:"
    if not table.key and not table.whole_before:
        reason = "its primary key is deferrable" if table.primary_key and facts["identity"] == "d" else "it has no key"
        message = (
            f"{name} has no replica identity ({reason}), so publishing it would make its updates and deletes fail."
        )
        fix = "Add a primary key, list it under `exclude`, set `prepare: auto` on the source, or run:"
    elif not table.whole_before and any(leaf["identity"] not in (facts["identity"], "f") for leaf in leaves):
        message = f"{name} and its partitions differ in replica identity."
    elif not table.whole_before and set(table.key) & set(facts["computed"]):
        message = f"The key of {name} is a generated column, which the log leaves out."
    elif not table.whole_before and need.whole_before:
        message = f"{name} needs whole before images, because {need.whole_before}."
    else:
        if not table.whole_before and need.prefers_whole and not column_list(table):
            yield Problem(f"{name}: {need.prefers_whole}.", "Whole rows prevent that:", statements, name, warning=True)
        if not table.whole_before:
            return
        message = ""
    if facts["computed"] and connection.info.server_version >= STORED_GENERATED_IS_LOGGED:
        message = f"{name} has virtual generated columns, so its updates would fail if published with whole rows."
        yield Problem(message, "Make those columns stored, or identify its rows by a primary key.", table=name)
    elif column_list(table):
        # Whole rows would mend it, but with a column list they would make the table's updates fail.
        yield Problem(message, f"Alter it, or publish it without a column list in {publication}.", table=name)
    elif message:
        yield Problem(message, fix, statements, name, automatic=True)
