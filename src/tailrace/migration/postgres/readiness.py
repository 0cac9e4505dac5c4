"""What keeps a schema from being copied between two PostgreSQL databases."""

from collections.abc import Sequence
from contextlib import closing

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, Server, quote
from tailrace.migration.contract import Moved
from tailrace.migration.postgres.items import Blueprint
from tailrace.migration.postgres.programs import program_problem
from tailrace.migration.postgres.reader import SchemaReader
from tailrace.model.errors import Problem, TailraceError, Transient
from tailrace.targets.postgres.privileges import may_silence

_NAMED = 10
_EXTENSIONS = """
SELECT name, installed_version IS NOT NULL OR trusted OR NOT superuser OR current_setting('is_superuser')::bool
FROM pg_available_extensions JOIN pg_available_extension_versions USING (name) WHERE version = default_version
"""


def problems(reader: SchemaReader, target: Server, tables: Sequence[Moved]) -> list[Problem]:
    with closing(reader.server.connect()) as source:
        if problem := program_problem(source.info.server_version):
            return [problem]
    if tables and all(moved.name != moved.table.name for moved in tables):
        message = "Between PostgreSQL databases, `copy_schema` keeps the source's names."
        return [Problem(message, "Remove `schema` and `as`, and move into a database of its own.")]
    try:
        blueprint = reader.read(tables)
    except Transient:
        raise
    except TailraceError as error:
        return [Problem(f"The source's schema cannot be read. {error.message}", error.fix)]
    with closing(target.connect()) as connection, target.errors():
        return [*_extensions(connection, blueprint), *_foreign_keys(connection, blueprint), *_left(blueprint)]


def _extensions(connection: Connection, blueprint: Blueprint) -> list[Problem]:
    installable = dict(run(connection, _EXTENSIONS).fetchall())
    found = []
    for item in blueprint.items.values():
        name = item.label.removeprefix("extension ").strip('"')
        if item.kind != "EXTENSION" or installable.get(name):
            continue
        if name in installable:
            message = f"The target's role may not be allowed to create the extension {name}."
            found.append(Problem(message, "Have the DBA run:", item.statements, warning=True))
        else:
            message = f"The target's server lacks the extension {name}, so whatever needs it cannot be copied."
            found.append(Problem(message, "Install it there.", warning=True))
    return found


def _foreign_keys(connection: Connection, blueprint: Blueprint) -> list[Problem]:
    if not any(item.kind == "FK CONSTRAINT" for item in blueprint.items.values()):
        return []
    if may_silence(connection):
        return []
    message = "Foreign keys will be built and checked during the cutover, which then takes longer."
    if connection.info.server_version < 150000:
        return [Problem(message, "Only a superuser can keep them from refusing the stream's rows.", warning=True)]
    grant = f"GRANT SET ON PARAMETER session_replication_role TO {quote(connection.info.user)};"
    return [Problem(message, "To have them built beforehand, have the target's DBA run:", (grant,), warning=True)]


def _left(blueprint: Blueprint) -> list[Problem]:
    if not blueprint.left:
        return []
    names = [left.what for left in blueprint.left]
    more = f", and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    message = f"`copy_schema` will leave out {', '.join(names[:_NAMED])}{more}."
    return [Problem(message, "`tailrace cutover` lists each with its reason.", warning=True)]
