"""The `tailrace` command: its subcommands, signals, and how errors end it."""

import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from tailrace.cli.output import configure_logging
from tailrace.drivers import links
from tailrace.model.errors import Stopped, TailraceError
from tailrace.model.row_values import describe_error, describe_traceback
from tailrace.model.secrets import redact
from tailrace.model.signals import stop_on_signals
from tailrace.process_setup import make_process_lean

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Change data capture: exactly once, and able to prove its copy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_GC_ALLOCATIONS = 50_000
_COMMANDS = (
    "tools.demo",
    "task.init",
    "task.check",
    "task.run",
    "task.status",
    "task.verify",
    "task.reload",
    "task.exceptions",
    "task.cycles",
    "task.diagnose",
    "task.cutover",
    "task.purge",
    "task.drop",
    "tools.connectors",
    "tools.conformance",
    "tools.decode",
    "fleet.serve",
    "fleet.apply",
    "fleet.ls",
    "fleet.start",
    "fleet.stop",
    "fleet.rm",
    "fleet.tokens",
    "fleet.audit",
)
"""Each is a module of this package, in the order of the help."""


def _in_lean_process(command: Callable[..., None]) -> Callable[..., None]:
    """The setup must come before the command imports NumPy and Arrow, and `--help` should not wait for it."""

    @wraps(command)
    def run(**arguments: object) -> None:
        make_process_lean()
        command(**arguments)

    return run


for _module in _COMMANDS:
    _group, _name = _module.split(".")
    _command = import_module(f"tailrace.cli.{_module}").command
    app.command(_name)(_in_lean_process(_command) if _group == "task" else _command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tailrace {version('tailrace')}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks. Allowed after the command too.")] = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> NoReturn:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    debug = "--debug" in sys.argv
    stop_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot spell must not end a report.
        sys.stdout.reconfigure(errors="backslashreplace")
    configure_logging(as_json=False, debug=debug)
    # Imports make many objects and no garbage, and a full collection of them all holds up every thread.
    gc.set_threshold(_GC_ALLOCATIONS)
    links.watch_process()
    status = 1
    try:
        app(arguments, prog_name="tailrace")
    except SystemExit as exit_:
        status = int(exit_.code or 0)
    except Stopped:
        log.error("Stopped before it was done.")
    except Exception as error:
        if debug:
            print(redact(describe_traceback(error)), file=sys.stderr)
        if isinstance(error, TailraceError):
            message = str(error)
            status = error.exit_status
        else:
            message = f"Unexpected {describe_error(error)}\nRun it again with --debug, and report what it shows."
        log.error("%s", message, extra={"final": True})
    try:
        sys.stdout.flush()
    finally:
        # A thread that waits on a dead network must not keep the process alive. All that matters is committed.
        os._exit(status)
