"""Trying a task before it is saved."""

from typing import Any

from fastapi import APIRouter

from tailrace.fleet.routes.parameters import ADMIN_WITH_TASK, VIEWER, Name, TaskText, TheFleet
from tailrace.model import connector
from tailrace.model.errors import TailraceError

router = APIRouter(tags=["drafts"])


@router.get("/connectors", **VIEWER)
def connectors() -> list[dict[str, Any]]:
    try:
        return connector.described()
    except (ImportError, AttributeError) as error:
        raise TailraceError(f"A connector cannot be loaded: {error}.", "Install its package again.") from error


@router.post("/drafts/{name}/survey", **ADMIN_WITH_TASK)
def survey(fleet: TheFleet, name: Name, text: TaskText) -> dict[str, Any]:
    """Tests the connections, and lists the source's tables."""
    return dict(fleet.try_draft(name, text, "survey"))


@router.post("/drafts/{name}/preview", **ADMIN_WITH_TASK)
def preview(fleet: TheFleet, name: Name, text: TaskText, table: str) -> dict[str, Any]:
    """A table's first rows, as the target would get them."""
    return dict(fleet.try_draft(name, text, "preview", table=table))


@router.post("/drafts/{name}/check", **ADMIN_WITH_TASK)
def check_draft(fleet: TheFleet, name: Name, text: TaskText) -> dict[str, Any]:
    return dict(fleet.try_draft(name, text, "check"))
