"""What every request passes before its route: the token, the size limits, and the audit log."""

import asyncio
import logging
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.fleet.api.access import MAX_TRIES, TRY_SECONDS, Access, LockedOut
from tailrace.fleet.catalog import Catalog, CatalogDown
from tailrace.model.secrets import redact
from tailrace.taskfile import MAX_BYTES

log = logging.getLogger(__name__)

OPENAPI = "/api/v1/openapi.json"
BAD_NAME = "A name has only letters, digits, spaces, dots, dashes and underscores. It starts with a letter or a digit."

_OPEN = ("/", "/healthz", OPENAPI)
_BODY_SECONDS = 30
_MAX_URL_BYTES = 16 << 10
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def refusal(status: int, message: str, fix: str = "", exit_status: int = 1) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(TRY_SECONDS)}}.get(status)
    text = {"message": message, "fix": fix}
    content = {key: redact(value).encode(errors="replace").decode() for key, value in text.items()}
    return JSONResponse(content | {"exit_status": exit_status}, status, headers)


class Gate:
    def __init__(self, app: ASGIApp, access: Access, catalog: Catalog) -> None:
        self._app = app
        self._access = access
        self._catalog = catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        audited = None

        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                if audited is not None:
                    detail = getattr(request.state, "detail", "")
                    with suppress(CatalogDown):
                        await run_in_threadpool(self._catalog.close_audit, audited, message["status"], detail)
            await send(message)

        if scope["path"] in _OPEN or scope["path"].startswith("/console/"):
            return await self._app(scope, receive, answer)
        address = request.client.host if request.client else ""
        if refused := self._identify(request, address):
            return await refused(scope, receive, answer)
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("ascii", "replace")
        if len(target) > _MAX_URL_BYTES:
            return await refusal(414, "A URL may have 16 KiB.", "Name tables by pattern.", 2)(scope, receive, answer)
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            action = redact(f"{request.method} {target}")[:1000]
            try:
                audited = await run_in_threadpool(self._catalog.open_audit, request.state.caller.name, address, action)
            except CatalogDown as error:
                return await refusal(503, error.message, error.fix)(scope, receive, answer)
        # Routes are matched on the decoded path, where a name with a slash would pass for another route.
        if b"%2f" in scope["raw_path"].lower():
            return await refusal(422, BAD_NAME, exit_status=2)(scope, receive, answer)
        body = await _body(request)
        if isinstance(body, Response):
            return await body(scope, receive, answer)
        waiting: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        try:
            await self._app(scope, replay, answer)
        except asyncio.CancelledError:
            # The web server would answer for us, with a bare status 500.
            with suppress(RuntimeError):  # The answer had begun.
                await refusal(503, "The server was stopped before this was done.", "Repeat it.")(scope, receive, send)
            raise

    def _identify(self, request: Request, address: str) -> Response | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            return refusal(401, "This needs a token.", "Send it as `Authorization: Bearer TOKEN`.")
        try:
            request.state.caller = self._access.identify(token.strip(), address)
        except LockedOut:
            return refusal(429, f"{MAX_TRIES} wrong tokens have come from this address.", "Wait a minute.")
        if request.state.caller:
            return None
        log.warning("A wrong token came from %s.", address)
        return refusal(
            401, "The server does not know this token.", "Ask an admin for one: `tailrace tokens --add NAME`."
        )


async def _body(request: Request) -> bytes | Response:
    too_large = refusal(413, "A request may have 1 MiB.", "Name tables by pattern.", 2)
    if int(request.headers.get("Content-Length", 0)) > MAX_BYTES:
        return too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BYTES:
                    return too_large
    except (TimeoutError, ClientDisconnect):
        return refusal(408, f"The request did not arrive in {_BODY_SECONDS} s.")
    return bytes(body)
