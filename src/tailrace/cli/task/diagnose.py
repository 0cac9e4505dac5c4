from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, TaskArgument, load_task
from tailrace.cli.output import duration, say, say_grid, say_json
from tailrace.operations.diagnose.report import Diagnosis


def command(task: TaskArgument, as_json: JsonOption = False) -> None:
    """Name the layer that causes the lag, and what to do. It is source, capture, network, engine or target."""
    if remote.in_fleet(task):
        found = remote.ask(Diagnosis, "GET", task, "diagnosis")
    else:
        settings = load_task(task)
        from tailrace.operations import commands

        found = commands.diagnose(settings)
    if as_json:
        say_json(found)
    else:
        show(found)


def show(found: Diagnosis) -> None:
    say(f"Bottleneck: {found.layer or 'none'}", found.evidence)
    if found.next_step:
        say(f"Next: {found.next_step}")
    say("")
    catch_up = "not at the present pace" if found.catch_up_seconds is None else duration(found.catch_up_seconds)
    headroom = "no limit in sight" if found.log_headroom_seconds is None else duration(found.log_headroom_seconds)
    say(
        f"Lag: {duration(found.lag_seconds)}",
        f"Time to catch up: {catch_up}",
        f"Time until the log runs out: {headroom}",
    )
    say(*(f"{name[:1].upper()}{name[1:]}: {value}" for name, value in found.facts.items()), "")
    rows = [
        [
            layer,
            None if figures.busy is None else f"{figures.busy:.0%}",
            figures.backlog_bytes,
            None if figures.round_trip_seconds is None else duration(figures.round_trip_seconds),
        ]
        for layer, figures in found.layers.items()
    ]
    say_grid(["layer", "busy", "backlog, bytes", "round trip"], rows)
