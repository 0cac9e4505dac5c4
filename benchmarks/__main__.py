"""python -m benchmarks [NAME...] [--rows N] [--times N] [--json FILE]"""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import statistics
import sys
import traceback
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks import chart, suite
from benchmarks.bench import BULK_TRANSACTION, FULL_SIZE, Bench
from tests.servers.process import OFFLINE_ENVIRONMENT


def parse_arguments(available):
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(available)}")
    parser.add_argument("--rows", type=int, default=FULL_SIZE, help="every size and duration scales with this")
    parser.add_argument("--times", type=int, default=1, help="run each so often, and give each figure's median")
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


def run(module, rows):
    with Bench(rows) as bench:
        module.run(bench)
    return bench.results


def medians(runs):
    return {
        label: {name: statistics.median_low(found[label][name] for found in runs) for name in figures}
        for label, figures in runs[0].items()
    }


def main():
    available = [module.name for module in pkgutil.iter_modules(suite.__path__)]
    arguments = parse_arguments(available)
    os.environ.update(OFFLINE_ENVIRONMENT)
    console = Console(width=None if sys.stdout.isatty() else 120, highlight=False)
    machine = f"{os.cpu_count()} {platform.machine()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB"
    console.print(f"{machine}, Python {platform.python_version()}, --rows {arguments.rows}")
    results = {}
    failed = []
    for name in arguments.names or available:
        module = importlib.import_module(f"{suite.__name__}.{name}")
        try:
            results[name] = medians([run(module, arguments.rows) for _ in range(arguments.times)])
        except Exception:  # A long run should still yield the other figures.
            traceback.print_exc()
            failed.append(name)
        else:
            show(console, name, module.__doc__, results[name])
    if arguments.rows == FULL_SIZE and results.keys() >= chart.BARS.keys():
        chart.draw(results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "rows": arguments.rows, **results}, indent=2))
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
