"""What the server remembers: tasks, tokens, verifications and the audit log."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tailrace.fleet.runners.process import Edition
from tailrace.model.errors import TailraceError

_KEPT_VERIFICATIONS = 50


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


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class CatalogDown(TailraceError):
    pass


def failure_of(error: Exception) -> TailraceError:
    reason = str(getattr(error, "orig", error)).partition("\n")[0]
    return CatalogDown(f"Cannot use the catalog: {reason}", "Check --catalog, and that its database is up.")


class Catalog:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        schema = sa.MetaData()
        self._tasks = sa.Table("tailrace_tasks", schema, autoload_with=engine)
        self._removed = sa.Table("tailrace_removed_tasks", schema, autoload_with=engine)
        self._tokens = sa.Table("tailrace_tokens", schema, autoload_with=engine)
        self._audit = sa.Table("tailrace_audit", schema, autoload_with=engine)
        self._verifications = sa.Table("tailrace_fleet_verifications", schema, autoload_with=engine)
        fleet = sa.Table("tailrace_fleet", schema, autoload_with=engine)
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
            raise failure_of(error) from error
        return rows

    def entries(self) -> list[tuple[Entry, dict[str, Any] | None]]:
        """Each with the status that it had when it last ended."""
        entries = []
        for row in self._run(sa.select(self._tasks)):
            status = row.pop("status")
            entries.append((Entry(**row), status))
        return entries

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
        self._run(self._tokens.insert().values(name=name, role=role, digest=digest, created_at=_now()))

    def remove_token(self, name: str) -> None:
        self._run(self._tokens.delete().filter_by(name=name))

    def open_audit(self, who: str, address: str, action: str) -> int:
        """Written before the action, so that nothing is done unrecorded."""
        values = {"time": _now(), "who": who, "address": address, "action": action, "detail": ""}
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
