"""`tailrace serve`."""

import ipaddress
import logging
import os
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvicorn

from tailrace.fleet import catalog_database
from tailrace.fleet.api import app
from tailrace.fleet.api.access import Access, Role
from tailrace.fleet.catalog import Catalog
from tailrace.fleet.fleet import Fleet
from tailrace.fleet.policy import Policy
from tailrace.fleet.runners.process import LocalProcess, Process
from tailrace.fleet.runners.spawner import Spawner
from tailrace.model.errors import TailraceError, UsageError

log = logging.getLogger(__name__)

_SAFE_TOKEN_LENGTH = 16


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    policy: Policy
    catalog: str | None = None
    ray: str | None = None
    certificate: Path | None = None
    key: Path | None = None


def _listen(options: Options) -> socket.socket:
    if options.key and not options.certificate:
        raise UsageError("--tls-key needs --tls-cert.")
    if options.certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.certificate, options.key, password="")
        except OSError as error:
            fix = "Give a PEM certificate, and its key without a passphrase."
            raise UsageError(f"Cannot use the TLS certificate: {error.strerror}.", fix) from error
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {options.host}, port {options.port}: {error.strerror}."
        raise TailraceError(message, "Choose another --port or --host.") from error
    # Connections inherit it. Without it, each answer on a kept-alive one waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not options.certificate and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Tokens and tasks will cross the network in the clear. Give --tls-cert and --tls-key.")
    return listener


def _access(kept: Catalog) -> Access:
    token = os.environ.get("TAILRACE_TOKEN", "").strip()
    if token and len(token) < _SAFE_TOKEN_LENGTH:
        log.warning("TAILRACE_TOKEN is short enough to guess. Use at least %d random characters.", _SAFE_TOKEN_LENGTH)
    access = Access(kept, token)
    if not access.has_admin:
        issued = access.issue(f"admin-{os.urandom(2).hex()}", Role.ADMIN)
        print(f"This admin token is shown only once:\n\n  export TAILRACE_TOKEN={issued}\n", flush=True)
    return access


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, fleet: Fleet) -> None:
        super().__init__(config)
        self._fleet = fleet

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        # A cancelled request still waits for its thread, and a command's thread waits until its task is stopped.
        self._fleet.close()


def serve(options: Options) -> None:
    """Until it is interrupted."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(options))
        spawner = stack.enter_context(closing(Spawner(options.policy)))
        spawner.warm()
        kept = stack.enter_context(catalog_database.opened(options.catalog))
        process: Callable[[str], Process] = partial(LocalProcess, spawner=spawner)
        if options.ray:
            from tailrace.fleet.runners import cluster

            process = stack.enter_context(cluster.connected(options.ray, kept.id, options.policy))
        access = _access(kept)
        fleet = stack.enter_context(closing(Fleet(kept, spawner, process)))
        config = uvicorn.Config(
            app.create(fleet, access),
            ssl_certfile=options.certificate,
            ssl_keyfile=options.key,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=1,
        )
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"{'https' if options.certificate else 'http'}://{host}:{listener.getsockname()[1]}"
        log.info("Serving %d tasks at %s", len(fleet.tagged(())), url)
        _Server(config, fleet).run([listener])
