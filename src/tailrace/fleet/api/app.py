"""The web application: the REST API, metrics and the console."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from tailrace.fleet.api.access import Access
from tailrace.fleet.api.gate import BAD_NAME, OPENAPI, Gate, refusal
from tailrace.fleet.api.metrics import Metrics
from tailrace.fleet.api.routes import commands, console, cycles, people, quarantine, tasks
from tailrace.fleet.api.routes.parameters import VIEWER
from tailrace.fleet.catalog import CatalogDown
from tailrace.fleet.fleet import Fleet, Missing, Outdated, Overloaded
from tailrace.fleet.policy import Forbidden
from tailrace.model.errors import TailraceError, UsageError

log = logging.getLogger(__name__)

_CONSOLE = Path(__file__).parents[1] / "console"
_STATUSES = {Missing: 404, Forbidden: 403, UsageError: 422, Outdated: 412, Overloaded: 429, CatalogDown: 503}
_THREADS = 200


class Refusal(BaseModel):
    message: str
    fix: str
    exit_status: int


def _fault(fault: dict[str, Any]) -> str:
    if fault["type"] == "string_pattern_mismatch":
        return BAD_NAME
    return f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}."


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, TailraceError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 409)
        return refusal(status, error.message, error.fix, error.exit_status)
    if isinstance(error, RequestValidationError):
        # The library's own answer repeats the input.
        return refusal(422, " ".join(map(_fault, error.errors())), exit_status=2)
    if isinstance(error, HTTPException) and error.status_code == 404:
        return refusal(404, f"The server has nothing at {request.url.path}.", f"{BAD_NAME} {OPENAPI} lists the routes.")
    if isinstance(error, HTTPException):
        response = refusal(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    log.error("%s %s failed.", request.method, request.url.path, exc_info=error)
    return refusal(500, f"Unexpected {type(error).__name__}.", "See the server's log, and report what it shows.")


@asynccontextmanager
async def _lifespan(_: FastAPI) -> AsyncIterator[None]:
    # Routes wait for tasks in threads, and those that wait long must leave some for the rest.
    to_thread.current_default_thread_limiter().total_tokens = _THREADS
    yield


def create(fleet: Fleet, access: Access) -> FastAPI:
    refused: dict[int | str, dict[str, Any]] = {"4XX": {"model": Refusal, "description": "What is wrong, and its fix."}}
    app = FastAPI(
        title="Tailrace",
        version=version("tailrace"),
        openapi_url=OPENAPI,
        docs_url=None,
        redoc_url=None,
        responses=refused,
        lifespan=_lifespan,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.fleet = fleet
    app.state.access = access
    app.add_middleware(Gate, access=access, catalog=fleet.catalog)
    for kind in (TailraceError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    for module in (tasks, commands, cycles, quarantine, people, console):
        app.include_router(module.router, prefix="/api/v1")
    registry = CollectorRegistry()
    registry.register(Metrics(fleet))

    @app.get("/healthz")
    async def health() -> dict[str, bool]:
        return {"ok": True}

    @app.get("/metrics", response_class=Response, **VIEWER)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return FileResponse(_CONSOLE / "index.html")

    app.mount("/console", StaticFiles(directory=_CONSOLE))
    return app
