"""What the server remembers: tasks, tokens, verifications and the audit log."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from tailrace.drivers import links
from tailrace.engine.local_files import disk_error
from tailrace.fleet.runners.process import Edition
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.local import root
from tailrace.model.secrets import conceal_url

_KEPT_VERIFICATIONS = 50
_PING_SECONDS = 2
_ADVISORY_LOCK = 0x7461696C72616365
_ONE_SERVER = "A catalog has one server. Stop the other, or give this one its own TAILRACE_HOME and catalog."


@dataclass(frozen=True)
class Entry:
    """A task in the catalog."""

    name: str
    text: str = field(repr=False)
    shown: str
    """The text without its secrets."""
    summary: dict[str, Any]
    revision: int = 1
    wanted: bool = False
    holds: list[str] = field(default_factory=list)
    """The stops that keep it stopped."""

    @property
    def edition(self) -> Edition:
        return Edition(self.revision, self.text)

    @property
    def tags(self) -> list[str]:
        return list(self.summary["tags"])


class AuditSearch(BaseModel):
    search: str = Field("", max_length=200)
    failed: bool = False
    drafts: bool = False
    """Whether to include the wizard's tests and previews, which are many."""
    offset: int = Field(0, ge=0, lt=2**31)
    limit: int = Field(50, ge=1, le=1000)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def opened(url: str | None) -> Iterator["Catalog"]:
    """Migrated, and closed to any other server."""
    folder = root().absolute() / "fleet"
    with ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", timeout=5, thread_local=False))
        except Timeout:
            raise TailraceError(f"Another server is using {folder}.", _ONE_SERVER) from None
        except OSError as error:
            raise TailraceError(*disk_error("the fleet's files", folder, error)) from error
        try:
            engine = _engine(url or f"sqlite:///{folder}/catalog.db")
            stack.callback(engine.dispose)
            _migrate(engine)
            catalog = Catalog(engine)
        except (sa.exc.DBAPIError, OSError) as error:
            raise _failure(error) from error
        if engine.name == "postgresql":
            stack.enter_context(_kept_connected(engine))
        yield catalog


@contextmanager
def _kept_connected(engine: sa.Engine) -> Iterator[None]:
    """The lock goes with the connection, so after the database has restarted it must be taken again soon."""
    closed = threading.Event()

    def keep() -> None:
        while not closed.wait(_PING_SECONDS):
            with suppress(sa.exc.SQLAlchemyError, TailraceError):
                engine.connect().close()

    thread = threading.Thread(target=keep, name="catalog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closed.set()
        thread.join(0.5)


def _failure(error: Exception) -> TailraceError:
    reason = str(getattr(error, "orig", error)).partition("\n")[0]
    return CatalogDown(f"Cannot use the catalog: {reason}", "Check --catalog, and that its database is up.")


class CatalogDown(TailraceError):
    pass


def _engine(url: str) -> sa.Engine:
    conceal_url(url)
    scheme, _, rest = url.partition("://")
    if scheme in ("postgres", "postgresql"):
        return sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: _connect(f"postgresql://{rest}"),
            pool_size=1,
            max_overflow=0,
            pool_pre_ping=True,
            hide_parameters=True,
        )
    if scheme != "sqlite" or not rest.startswith("/") or rest in ("/", "/:memory:"):
        raise UsageError("The catalog must be postgresql://user@host/database or sqlite:///FILE.")
    # It holds whatever passwords the tasks were sent with.
    Path(rest[1:]).touch(0o600)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=rest[1:]), hide_parameters=True, connect_args={"timeout": 30}
    )
    # The driver would otherwise commit each statement of a migration by itself.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def _connect(url: str) -> Any:
    """The one connection, which holds the lock: a server that has lost it can change nothing."""
    import psycopg

    from tailrace.drivers.postgres import pooler

    with ExitStack() as stack:
        connection = psycopg.connect(url, connect_timeout=10, autocommit=True)
        stack.callback(connection.close)
        links.watch(connection.fileno())
        if not pooler.is_direct(connection):
            with psycopg.connect(url, connect_timeout=10, autocommit=True) as other:
                pooler.require_own_session("catalog", pooler.asking(connection), pooler.asking(other))
        connection.autocommit = False
        # Or a machine that has died would hold the lock for hours.
        connection.execute("SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5")
        connection.execute("SET tcp_keepalives_count = 4; SET tcp_user_timeout = 40000")
        if connection.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_LOCK]).fetchone() != (True,):
            raise CatalogDown("Another server is using this catalog.", _ONE_SERVER)
        connection.commit()
        stack.pop_all()
    return connection


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with engine.begin() as config.attributes["connection"]:
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise TailraceError("The catalog was written by a later Tailrace.", "Upgrade Tailrace.") from error


class Catalog:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        names = [f"tailrace_{name}" for name in ("fleet", "tasks", "tokens", "audit", "fleet_verifications")]
        schema = sa.MetaData()
        schema.reflect(engine, only=[*names, "tailrace_removed_tasks"])
        self._removed = schema.tables["tailrace_removed_tasks"]
        fleet, self._tasks, self._tokens, self._audit, self._verifications = (schema.tables[name] for name in names)
        self.id: str = self._run(sa.select(fleet))[0]["id"]

    def _run(self, *statements: sa.Executable) -> list[dict[str, Any]]:
        """In one transaction. Returns the last one's rows."""
        rows: list[dict[str, Any]] = []
        try:
            with self._engine.begin() as connection:
                for statement in statements:
                    result = connection.execute(statement)
                    rows = [dict(row) for row in result.mappings()] if result.returns_rows else []
        except sa.exc.SQLAlchemyError as error:
            raise _failure(error) from error
        return rows

    def entries(self) -> list[tuple[Entry, dict[str, Any] | None]]:
        """Each with the status that it had when it last ended."""
        rows = self._run(sa.select(self._tasks))
        return [(Entry(**{k: v for k, v in row.items() if k != "status"}), row["status"]) for row in rows]

    def add(self, entry: Entry) -> None:
        self._run(self._tasks.insert().values(asdict(entry)))

    def change(self, entries: list[Entry]) -> None:
        self._run(*(self._tasks.update().filter_by(name=entry.name).values(asdict(entry)) for entry in entries))

    def keep_status(self, name: str, status: dict[str, Any] | None) -> None:
        self._run(self._tasks.update().filter_by(name=name).values(status=status))

    def remove(self, entry: Entry) -> None:
        self._run(
            self._tasks.delete().filter_by(name=entry.name),
            self._verifications.delete().filter_by(task=entry.name),
            self._removed.delete().filter_by(name=entry.name),
            self._removed.insert().values(name=entry.name, revision=entry.revision),
        )

    def first_revision(self, name: str) -> int:
        """A task goes on from a removed one of its name, so that an edit of that one cannot overwrite it."""
        removed = self._run(sa.select(self._removed).filter_by(name=name))
        return int(removed[0]["revision"]) + 1 if removed else 1

    def add_verification(self, name: str, report: dict[str, Any]) -> None:
        table = self._verifications
        kept = sa.select(table.c.id).filter_by(task=name).order_by(table.c.id.desc()).limit(_KEPT_VERIFICATIONS)
        older = table.delete().where(table.c.task == name, table.c.id.not_in(kept))
        self._run(table.insert().values(task=name, report=report), older)

    def verifications(self, name: str) -> list[dict[str, Any]]:
        query = sa.select(self._verifications).filter_by(task=name).order_by(self._verifications.c.id.desc())
        return [row["report"] for row in self._run(query)]

    def tokens(self) -> list[dict[str, Any]]:
        return self._run(sa.select(self._tokens).order_by(self._tokens.c.name))

    def add_token(self, name: str, role: str, digest: str) -> None:
        self._run(self._tokens.insert().values(name=name, role=role, digest=digest, created_at=now()))

    def remove_token(self, name: str) -> None:
        self._run(self._tokens.delete().filter_by(name=name))

    def open_audit(self, who: str, address: str, action: str) -> int:
        """Written before the action, so that nothing is done unrecorded."""
        values = {"time": now(), "who": who, "address": address, "action": action, "detail": ""}
        return int(self._run(self._audit.insert().values(values).returning(self._audit.c.id))[0]["id"])

    def close_audit(self, number: int, status: int, detail: str) -> None:
        self._run(self._audit.update().filter_by(id=number).values(status=status, detail=detail))

    def audit(self, limit: int, before: int | None) -> list[dict[str, Any]]:
        query = sa.select(self._audit).order_by(self._audit.c.id.desc()).limit(limit)
        return self._run(query if before is None else query.where(self._audit.c.id < before))

    def search_audit(self, search: AuditSearch) -> dict[str, Any]:
        """One page of the entries that match, how many do, and how many there are."""
        table = self._audit
        conditions: list[sa.ColumnElement[bool]] = []
        for word in search.search.replace("\0", " ").split():
            places = [
                column.icontains(word, autoescape=True) for column in (table.c.who, table.c.address, table.c.detail)
            ]
            # An action is recorded as its URL.
            conditions.append(sa.or_(*places, table.c.action.icontains(quote(word, errors="replace"), autoescape=True)))
        if search.failed:
            conditions.append(table.c.status >= 400)
        if not search.drafts:
            conditions.append(~table.c.action.startswith("POST /api/v1/console/drafts/"))
        counting = sa.select(sa.func.count().label("number")).select_from(table)
        page = sa.select(table).where(*conditions).order_by(table.c.id.desc()).limit(search.limit).offset(search.offset)
        return {
            "entries": self._run(page),
            "offset": search.offset,
            "matching": self._run(counting.where(*conditions))[0]["number"],
            "total": self._run(counting)[0]["number"],
        }
