"""How a running task carries out the commands that reach it."""

from collections.abc import Sequence
from dataclasses import replace

from tailrace.model.checkpoint import to_json
from tailrace.model.errors import TailraceError, UsageError
from tailrace.operations import command_socket, offline
from tailrace.operations.cutover import cut_over
from tailrace.operations.cycles import CycleLists, CycleRequest, of_running_task
from tailrace.operations.purge import PurgeReport, purge_target
from tailrace.operations.quarantine import ExceptionLists, Page, QuarantineReport, doubt_unmended, list_rows
from tailrace.operations.running_task import RunningTask
from tailrace.operations.status.report import Status


def answer(task: RunningTask, request: command_socket.Request) -> str:
    """Returns JSON. Only a task that is asked to verify or to diagnose pays for those imports."""
    if request["command"] == "status":
        return to_json(task.status())
    if task.settings.path and request["path"] != str(task.settings.path.resolve()):
        raise TailraceError(f"A task of this name and source is running from another file, {task.settings.path}.")
    match request["command"]:
        case "verify":
            from tailrace.operations.verify.table import Request
            from tailrace.operations.verify.verify import verify

            return to_json(verify(task, request["tables"], Request(request["repair"], request["where"])))
        case "reload":
            return to_json(_reload(task, request["tables"], request["where"]))
        case "purge":
            return to_json(_purge(task))
        case "cutover":
            return to_json(cut_over(task))
        case "diagnose":
            from tailrace.operations.diagnose.diagnose import diagnose

            return to_json(diagnose(task))
        case "exceptions":
            records = {name: applier.target.exceptions(request["limit"]) for name, applier in task.appliers.items()}
            return to_json(records, ExceptionLists)
        case "quarantined":
            return to_json(_quarantined(task, Page(**request["page"])))
        case "retry_quarantined":
            page = Page(**request["page"])
            _retry_quarantined(task, page.target)
            return to_json(_quarantined(task, page))
        case "cycles":
            return to_json(of_running_task(task, CycleRequest(**request["cycles"])), CycleLists)
    raise UsageError(f"The running task does not know the command {request['command']}.", "Restart it to upgrade it.")


def _reload(task: RunningTask, tables: Sequence[str], where: str) -> Status:
    task.refresh()
    chosen = task.choose(tables)
    mark = task.context.source.head().mark
    for name, labels in chosen.items():
        applier = task.appliers[name]
        task.result(applier, applier.reload(labels, mark, where))
    return reloaded(task, chosen, mark)


def reloaded(task: RunningTask, chosen: dict[str, list[str]], mark: str) -> Status:
    """Waits until the chosen tables are right through the mark, and returns the status of those alone."""
    task.catch_up(mark, chosen)
    status = task.status()
    for name, target in status.targets.items():
        tables = {label: table for label, table in target.tables.items() if label in chosen[name]}
        status.targets[name] = replace(target, tables=tables)
    return status


def _quarantined(task: RunningTask, page: Page) -> QuarantineReport:
    names = offline.chosen_targets(task.settings, page.target)
    task.wait(lambda: all(name in task.appliers and task.appliers[name].status.connected for name in names))
    targets = {name: task.appliers[name].target for name in names}
    checkpoints = {name: task.appliers[name].status.checkpoint for name in names}
    return list_rows(targets, checkpoints, page)


def _retry_quarantined(task: RunningTask, target: str | None) -> None:
    """It first catches up, since the log may mend some rows and bring other bad ones."""
    task.refresh()
    names = offline.chosen_targets(task.settings, target)
    mark = task.context.source.head().mark
    task.catch_up(mark, {name: tables for name, tables in task.choose(()).items() if name in names})
    doubted = {}
    for name in names:
        applier = task.appliers[name]
        doubted[name] = task.result(applier, applier.ask(lambda session: doubt_unmended(session.states, mark)))
    task.catch_up(mark, doubted)


def _purge(task: RunningTask) -> PurgeReport:
    """The task first follows its file, which protects the live rows."""
    task.refresh()
    task.catch_up(task.context.source.head().mark)
    report = PurgeReport(confirmed=True)
    for name, applier in task.appliers.items():
        purged = task.result(applier, applier.ask(lambda session: purge_target(session.states)))
        if purged.columns:
            report.targets[name] = purged
    return report
