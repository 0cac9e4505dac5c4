"""Listing, saving, starting and stopping tasks, and the connectors that they can use."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel

from tailrace.fleet.api.routes.parameters import (
    ADMIN,
    ADMIN_WITH_TASK,
    OPERATOR,
    VIEWER,
    Name,
    TaskText,
    TheFleet,
    is_json,
)
from tailrace.fleet.fleet import Change
from tailrace.fleet.keeper import Keeper
from tailrace.model import connector
from tailrace.model.errors import TailraceError, UsageError
from tailrace.operations.status.report import State

router = APIRouter(tags=["tasks"])

_RECENT = 40

Tags = Annotated[list[str], Query(alias="tag", max_length=100, description="Tasks with any of these tags.")]
Everything = Annotated[bool, Query(alias="all", description="Every task, in place of a tag.")]
Names = Annotated[list[str], Query(alias="task", description="Only these, of the tags' or as a selection.")]


class Task(BaseModel):
    name: str
    tags: list[str]
    state: State
    error: str
    source: str
    targets: dict[str, str]
    revision: int
    holds: list[str]
    """The stops that keep it stopped: `name`, `all`, `selection` or `tag:T`."""
    concerns: list[str]
    """What needs attention besides its state, error and lag, such as quarantined rows or a failed step."""
    lag_seconds: float | None
    recent_lag: list[float | None]
    rows_per_second: float
    tables: int
    suspended: int
    restarts: int
    pid: int | None
    node: str


class TaskDetail(Task):
    text: str
    """With `***` for each secret. Sent back unchanged, it keeps them."""
    status: dict[str, Any] | None


class Saved(BaseModel):
    name: str
    tags: list[str]
    state: State
    change: Change
    revision: int
    text: str


def _task(keeper: Keeper) -> Task:
    entry = keeper.entry
    condition = keeper.condition
    recent = list(keeper.samples)[-_RECENT:] if condition.alive else []
    tables = condition.tables
    return Task(
        name=entry.name,
        tags=entry.tags,
        state=condition.state,
        error=condition.error,
        source=entry.summary["source"],
        targets=entry.summary["targets"],
        revision=entry.revision,
        holds=entry.holds,
        concerns=condition.concerns,
        lag_seconds=condition.lag_seconds,
        recent_lag=[sample.lag_seconds for sample in recent],
        rows_per_second=recent[-1].rows_per_second if recent else 0,
        tables=len(tables),
        suspended=sum(table["state"] == "suspended" for table in tables),
        restarts=keeper.restarts,
        pid=condition.status["pid"] if condition.alive and condition.status else None,
        node=condition.node,
    )


@router.get("/connectors", **VIEWER)
def connectors() -> list[dict[str, Any]]:
    try:
        return connector.described()
    except (ImportError, AttributeError) as error:
        raise TailraceError(f"A connector cannot be loaded: {error}.", "Install its package again.") from error


@router.get("/tasks", **VIEWER)
def list_tasks(fleet: TheFleet, tags: Tags = []) -> list[Task]:  # noqa: B006
    return [_task(keeper) for keeper in fleet.tagged(tags)]


@router.get("/tasks/{name}", **VIEWER)
def read_task(fleet: TheFleet, name: Name) -> TaskDetail:
    keeper = fleet.keeper(name)
    return TaskDetail(**dict(_task(keeper)), text=keeper.entry.shown, status=keeper.condition.status)


@router.put("/tasks/{name}", **ADMIN_WITH_TASK)
def save_task(
    request: Request,
    response: Response,
    fleet: TheFleet,
    name: Name,
    text: TaskText,
    dry_run: bool = False,
    force: Annotated[bool, Query(description="Even if it adds a table that the source lacks.")] = False,
    if_match: Annotated[int | None, Header(description="Only if it is at this revision; 0: only if it is new.")] = None,
) -> Saved:
    """A new task is stopped. A running one follows the edit, and is restarted if its source has changed.

    An edit that is sent as JSON keeps the comments of the stored text.
    """
    change, entry = fleet.save(name, text, if_match, dry_run, keep_comments=is_json(request), force=force)
    outcome = f"would be {change}" if dry_run else change
    request.state.detail = f"{outcome}, revision {entry.revision}"
    response.status_code = 201 if change == "created" and not dry_run else 200
    state = State.STOPPED if change == "created" else fleet.keeper(name).condition.state
    return Saved(name=name, tags=entry.tags, state=state, change=change, revision=entry.revision, text=entry.shown)


@router.delete("/tasks/{name}", status_code=204, **ADMIN)
def remove_task(fleet: TheFleet, name: Name) -> None:
    """Stops it and forgets it. Its source goes on keeping log for it, unless it was dropped first."""
    fleet.remove(name)


@router.post("/tasks/{name}/start", **OPERATOR)
def start_task(fleet: TheFleet, name: Name) -> Task:
    return _task(fleet.switch(name, wanted=True))


@router.post("/tasks/{name}/stop", **OPERATOR)
def stop_task(fleet: TheFleet, name: Name) -> Task:
    """Answers once it has stopped. A command that is working on it ends too."""
    return _task(fleet.switch(name, wanted=False))


@router.get("/tasks/{name}/log", **VIEWER)
def read_log(fleet: TheFleet, name: Name, limit: Annotated[int, Query(ge=1, le=10_000)] = 200) -> list[dict[str, str]]:
    return fleet.keeper(name).process.log(limit)


def _require_choice(tags: list[str], names: list[str], everything: bool) -> None:
    if bool(tags or names) == everything:
        raise UsageError("Give either `tag` or `task`, or else `all=true`.")


@router.post("/bulk/start", **OPERATOR)
def start_group(
    request: Request,
    fleet: TheFleet,
    tags: Tags = [],  # noqa: B006
    names: Names = [],  # noqa: B006
    everything: Everything = False,
    force: bool = False,
) -> list[Task]:
    """Starts new tasks, and those that the matching bulk stop stopped. With `force`, the others too."""
    _require_choice(tags, names, everything)
    tasks = [_task(keeper) for keeper in fleet.start_group(tags, names, force)]
    request.state.detail = ", ".join(task.name for task in tasks if not task.holds)
    return tasks


@router.post("/bulk/stop", **OPERATOR)
def stop_group(
    request: Request,
    fleet: TheFleet,
    tags: Tags = [],  # noqa: B006
    names: Names = [],  # noqa: B006
    everything: Everything = False,
) -> list[Task]:
    """Answers once they have stopped."""
    _require_choice(tags, names, everything)
    tasks = [_task(keeper) for keeper in fleet.stop_group(tags, names)]
    request.state.detail = ", ".join(task.name for task in tasks)
    return tasks
