"""python -m benchmarks [NAME...] [--rows N] [--json FILE]"""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import sys
import traceback
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks import suite
from benchmarks.bench import BULK_TRANSACTION, Bench
from tests.servers.process import OFFLINE_ENVIRONMENT


def parse_arguments(available):
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(available)}")
    parser.add_argument("--rows", type=int, default=1_000_000, help="every size and duration scales with this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(available):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}; there are {', '.join(available)}")
    if arguments.rows <= 0 or arguments.rows % BULK_TRANSACTION:
        parser.error(f"--rows must be a positive multiple of {BULK_TRANSACTION}")
    return arguments


def show(console, name, about, results):
    columns = list(dict.fromkeys(column for figures in results.values() for column in figures))
    table = Table("")
    for column in columns:
        table.add_column(column.replace("_", " "), justify="right")
    for label, figures in results.items():
        values = [figures.get(column, "") for column in columns]
        table.add_row(label, *(f"{value:,.2f}" if isinstance(value, float) else str(value) for value in values))
    console.print(f"\n[bold]{name}[/]: {about}", table)


def main():
    available = [module.name for module in pkgutil.iter_modules(suite.__path__)]
    arguments = parse_arguments(available)
    os.environ.update(OFFLINE_ENVIRONMENT)
    console = Console(width=None if sys.stdout.isatty() else 120, highlight=False)
    machine = f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB"
    console.print(f"{machine}, Python {platform.python_version()}, --rows {arguments.rows}")
    results, failed = {}, []
    for name in arguments.names or available:
        module = importlib.import_module(f"{suite.__name__}.{name}")
        try:
            with Bench(arguments.rows) as bench:
                module.run(bench)
        except Exception:  # A long run should still yield the other figures.
            traceback.print_exc()
            failed.append(name)
        else:
            results[name] = bench.results
            show(console, name, module.__doc__, bench.results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": arguments.rows, **results}, indent=2))
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
