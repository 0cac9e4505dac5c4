"""Runs pg_dump and pg_restore, as the PATH has them."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence

from psycopg.conninfo import make_conninfo

from tailrace.drivers.postgres.connection import Server, quote
from tailrace.drivers.scratch import scratch_folder
from tailrace.model.errors import Locked, Problem, TailraceError, Transient
from tailrace.model.schema import TableName

_PROGRAMS = ("pg_dump", "pg_restore")
_LOCK_WAIT = "700ms"
"""This is under the deadlock timeout, so that pg_dump gives way before a migration is made to."""
# These make pg_dump spell constants as our own connections do.
_OPTIONS = "-c standard_conforming_strings=on -c TimeZone=UTC -c lc_monetary=C -c bytea_output=hex"
_OTHER_SECRETS = ("sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
"""Unlike the password, these have no environment variable."""


def program_problem(server_version: int) -> Problem | None:
    needed = server_version // 10000
    fix = f"Install PostgreSQL's client programs of version {needed} or later, and put them first on the PATH."
    for program in _PROGRAMS:
        path = shutil.which(program)
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout if path else ""
        version = re.search(r"\d+", banner)
        if not version:
            return Problem(f"`copy_schema` needs {program}, which is not on the PATH.", fix)
        if int(version[0]) < needed:
            return Problem(f"{path} is of version {version[0]}, too old for a source of version {needed}.", fix)
    return None


def dump_schema(server: Server, snapshot: str, left_out: Collection[TableName]) -> str:
    """Returns the schema as a script, in which each object has a heading with its address and its dependencies."""
    parameters = {key: str(value) for key, value in server.parameters().items()}
    parameters["options"] = f"{parameters.get('options', '')} {_OPTIONS}"
    environment = os.environ | {"LC_ALL": "C"}
    with scratch_folder() as folder:
        # Any user of the machine can read a command line, so secrets go another way.
        if "password" in parameters:
            environment["PGPASSWORD"] = parameters.pop("password")
        if secrets := [f"{name}={parameters.pop(name)}\n" for name in _OTHER_SECRETS if name in parameters]:
            services = folder / "services"
            services.write_text("[source]\n" + "".join(secrets), "utf-8")
            environment |= {"PGSERVICEFILE": str(services), "PGSERVICE": "source"}
        archive = str(folder / "schema")
        dump = [
            "pg_dump",
            f"--dbname={make_conninfo(**parameters)}",
            f"--snapshot={snapshot}",
            f"--file={archive}",
            f"--lock-wait-timeout={_LOCK_WAIT}",
            "--format=custom",
            "--encoding=UTF8",
            "--schema-only",
            "--no-password",
            "--no-publications",
            "--no-subscriptions",
            "--exclude-schema=tailrace",
            "--exclude-schema=tailrace_*",
            "--exclude-table=*.tailrace_load_*",
            *(f"--exclude-table={quote(*name)}" for name in left_out),
        ]
        _run(dump, environment)
        sections = ["--section=pre-data", "--section=post-data"]
        return _run(["pg_restore", "--verbose", "--no-tablespaces", *sections, "--file=-", archive], environment)


def _run(command: Sequence[str], environment: dict[str, str]) -> str:
    done = subprocess.run(command, capture_output=True, env=environment, stdin=subprocess.DEVNULL, check=False)
    if not done.returncode:
        return done.stdout.decode()
    lines = done.stderr.decode(errors="replace").splitlines()
    reason = next((line for line in lines if "error:" in line), f"{command[0]} ended with status {done.returncode}")
    if "statement timeout" in reason:
        raise Locked("Waiting for a lock on the source, to read its schema.")
    if "permission denied" in reason:
        raise TailraceError(reason, "Grant the source's role SELECT on that table, and USAGE on its schema.")
    if "password" in reason:
        raise TailraceError(reason, "Check the user and password in the source's URL.")
    # The connection has failed, or a migration has changed what was being read.
    raise Transient(reason)
