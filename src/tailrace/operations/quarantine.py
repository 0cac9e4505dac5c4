"""Lists quarantined rows with what has become of them, and has those that are not mended read again."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tailrace.engine.tables.doubts import MAX_STORED_VALUES, scope_of_keys
from tailrace.engine.tables.route import Route
from tailrace.engine.tables.table_states import TableStates
from tailrace.engine.tables.unmended import brought_up_to_date, key_of
from tailrace.model.batch import Rows
from tailrace.model.checkpoint import Checkpoint, Phase, Quarantined
from tailrace.model.errors import UsageError
from tailrace.model.quarantine import Quarantine
from tailrace.model.scope import Doubt, Scope
from tailrace.model.target import Target

MAX_RECORDS = MAX_STORED_VALUES
"""Only so many of a target's latest records are read."""

ExceptionLists = dict[str, list[Quarantined]]


@dataclass(frozen=True)
class Page:
    limit: int
    offset: int = 0
    unmended_only: bool = False
    target: str | None = None
    search: str = ""
    """Only the rows that have all these words in their table, key, column or reason."""


@dataclass(frozen=True)
class QuarantinedRow:
    target: str
    table: str
    key: dict[str, str | None]
    column: str | None
    reason: str
    row: dict[str, str | None]
    cycle_id: int
    """The last cycle that refused it."""
    mended: bool | None
    """The target has the row now, or the source no longer does. None if that is not known."""


@dataclass
class QuarantineReport:
    rows: list[QuarantinedRow] = field(default_factory=list)
    total: int = 0
    """On all pages together."""
    unmended: int = 0
    """This includes the rows of which it is not known."""
    offset: int = 0
    left_out: int = 0
    is_cut: bool = False
    """A target has more than `MAX_RECORDS` records, and the older ones are in none of these figures."""


def list_rows(targets: Mapping[str, Target], checkpoints: Mapping[str, Checkpoint], page: Page) -> QuarantineReport:
    rows: list[QuarantinedRow] = []
    is_cut = False
    for name, target in targets.items():
        records = target.exceptions(MAX_RECORDS + 1)
        is_cut = is_cut or len(records) > MAX_RECORDS
        rows += _judged(name, _latest_of_each(records[:MAX_RECORDS]), checkpoints[name])
    unmended = [row for row in rows if not row.mended]
    chosen = unmended if page.unmended_only else rows
    rows = sorted((row for row in chosen if _has_words(row, page.search)), key=_place)
    shown = rows[page.offset : page.offset + page.limit]
    return QuarantineReport(shown, len(rows), len(unmended), page.offset, len(rows) - len(shown), is_cut)


def _has_words(row: QuarantinedRow, search: str) -> bool:
    key = [f"{name} = {value}" for name, value in row.key.items()]
    text = " ".join([row.target, row.table, *key, row.column or "", row.reason]).casefold()
    return all(word in text for word in search.casefold().split())


def _place(row: QuarantinedRow) -> tuple[object, ...]:
    """A target gives one cycle's records in any order, and pages need the same one each time."""
    # Shorter texts come first, which puts whole numbers in their order.
    cells = [(len(value or ""), value or "") for _, value in sorted((row.key or row.row).items())]
    return bool(row.mended), row.target, -row.cycle_id, row.table, cells


def _latest_of_each(records: Sequence[Quarantined]) -> list[Quarantined]:
    latest: dict[tuple[str, str], Quarantined] = {}
    for record in records:
        rejection = record.rejection
        identity = json.dumps(rejection.key or rejection.row, sort_keys=True)
        latest.setdefault((rejection.table, identity), record)
    return list(latest.values())


def _judged(target: str, records: Sequence[Quarantined], checkpoint: Checkpoint) -> Iterator[QuarantinedRow]:
    quarantines = {
        str(state.destination.name): state.quarantine
        for state in checkpoint.tables.values()
        if state.destination and state.quarantine and state.phase is Phase.STREAMING
    }
    followed = {table: set(quarantine.keys) for table, quarantine in quarantines.items()}
    for record in records:
        found = record.rejection
        quarantine = quarantines.get(found.table)
        mended: bool | None = True
        if record.cycle_id > checkpoint.cycle_id:
            # It was refused after the checkpoint was read.
            mended = False
        elif quarantine is None:
            mended = None
        elif key_of(found, quarantine.columns) in followed[found.table]:
            mended = False
        elif _is_among_others(record, quarantine):
            mended = False if quarantine.others else None
        yield QuarantinedRow(
            target, found.table, found.key, found.column, found.reason, found.row, record.cycle_id, mended
        )


def _is_among_others(record: Quarantined, quarantine: Quarantine) -> bool:
    return quarantine.waiting.spans(record.cycle_id) or quarantine.doubted.spans(record.cycle_id)


def doubt_unmended(states: TableStates, mark: str) -> list[str]:
    """Runs in the applier's thread, so that no row is refused meanwhile. Returns the tables that it put in doubt."""
    records = states.checkpoints.target.exceptions(MAX_RECORDS + 1)
    scopes = {}
    for name, route in states.routes.items():
        quarantine = brought_up_to_date(route.state.quarantine, route.shape, states.checkpoints.draft.cycle_id)
        scope = _unmended_scope(route, quarantine, records)
        if scope is not None and not states.policy.mends:
            message = f"{name} is replicated both ways, so its rows on {states.target} cannot be read again."
            raise UsageError(message, "Update each row on the side that is right.")
        if scope is not None:
            scopes[name] = scope
    for name, scope in scopes.items():
        doubt = Doubt("its quarantined rows are read again", scope, mark, may_remove=False, asked=True)
        states.retry_quarantined(name, doubt)
    states.checkpoints.save()
    return list(scopes)


def _unmended_scope(route: Route, quarantine: Quarantine, records: Sequence[Quarantined]) -> Scope | None:
    """It is the whole table unless the key of every such row is known, and None if there is no such row."""
    table = str(route.destination.name)
    ours = (record for record in records if record.rejection.table == table)
    others = [record.rejection for record in ours if _is_among_others(record, quarantine)]
    if not others and not quarantine.count:
        return None
    columns = () if route.shape.aggregate else route.shape.destination.key
    may_be_unread = len(records) > MAX_RECORDS and (quarantine.others > 0 or bool(others))
    were_deleted = len(others) < quarantine.others
    have_keys = bool(columns) and all(rejection.key.keys() == set(columns) for rejection in others)
    if may_be_unread or were_deleted or not have_keys:
        return Scope()
    keys = dict.fromkeys([*quarantine.keys, *(key_of(rejection, columns) for rejection in others)])
    return scope_of_keys(Rows.from_tuples(columns, list(keys)), route.shape)
