"""Opens the database of the catalog, migrates it, and keeps other servers out."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout

from tailrace.drivers import links
from tailrace.engine.local_files import disk_error
from tailrace.fleet.catalog import Catalog, CatalogDown, failure_of
from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.local import root
from tailrace.model.secrets import conceal_url

_PING_SECONDS = 2
_ADVISORY_LOCK = 0x7461696C72616365
_ONE_SERVER = "A catalog has one server. Stop the other, or give this one its own TAILRACE_HOME and catalog."


@contextmanager
def opened(url: str | None) -> Iterator[Catalog]:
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
            raise failure_of(error) from error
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
