"""What keeps a file from being replicated, with the CL commands that mend it."""

from collections.abc import Iterator

from tailrace.formats.mainframe import ebcdic
from tailrace.formats.mainframe.ibm_dates import DATE_FORMATS
from tailrace.model.errors import Problem, UsageError
from tailrace.model.source import Need
from tailrace.sources.ibmi.catalog import RRN, File, Name
from tailrace.sources.ibmi.fields import select_list

OWN_JOURNAL = "TAILRACE"


def _making(journal: Name) -> tuple[str, ...]:
    receiver = Name(journal.library, "TAILRA0001")
    return (
        f"CRTJRNRCV JRNRCV({receiver})",
        f"CRTJRN JRN({journal}) JRNRCV({receiver}) MNGRCV(*SYSTEM) DLTRCV(*NO) RCVSIZOPT(*MAXOPT3) MINENTDTA(*NONE)",
    )


def journal_problems(need: Need, file: File, usual: Name | None, is_only_journal: bool) -> Iterator[Problem]:
    """`usual` is a journal that other files of its library use."""
    name = str(file.name)
    journal = file.journal
    settings = file.settings
    if not journal:
        journal = usual or Name(file.system.library, OWN_JOURNAL)
        start = f"STRJRNPF FILE({file.system}) JRN({journal}) IMAGES(*BOTH) OMTJRNE(*OPNCLO)"
        message = f"{name} is not journaled, or this user may not see its journal."
        # A new journal fills the disk unless someone deletes its receivers, so that is the operator's decision.
        yield Problem(message, "Run:", (*(() if usual else _making(journal)), start), name, automatic=bool(usual))
        return
    if not settings:
        yield Problem(
            f"This user may not use {journal}, the journal of {name}.", "Grant *USE and *OBJEXIST on it.", table=name
        )
        return
    for fault, reason, change in (
        (not settings.active, "is not active", "JRNSTATE(*ACTIVE)"),
        (settings.minimized, "leaves unchanged fields out", "JRNRCV(*GEN) MINENTDTA(*NONE)"),
        (
            settings.cached and not is_only_journal,
            "caches entries, so it cannot be merged with others",
            "JRNCACHE(*NO)",
        ),
    ):
        if fault:
            yield Problem(
                f"{journal}, the journal of {name}, {reason}.", "Run:", (f"CHGJRN JRN({journal}) {change}",), name
            )
    if settings.deletes_receivers:
        message = f"The system deletes the receivers of {journal} as soon as they are detached, read or not."
        yield Problem(message, "That would leave a gap. Run:", (f"CHGJRN JRN({journal}) DLTRCV(*NO)",), warning=True)
    if not file.both:
        statement = (f"CHGJRNOBJ OBJ(({file.system} *FILE)) ATR(*IMAGES) IMAGES(*BOTH)",)
        if need.whole_before:
            message = f"{name} is journaled without before images, which are needed since {need.whole_before}."
            yield Problem(message, "Run:", statement, name, automatic=True)
        else:
            message = f"{name} is journaled without before images, so its key is the record number, {RRN}."
            yield Problem(message, "To replicate it by its own key, run:", statement, name, warning=True)


def column_problems(need: Need, file: File) -> Iterator[Problem]:
    name = str(file.name)
    if file.filtered:
        message = f"{name} has row permissions, which may hide rows from a load and do not apply to its journal."
        yield Problem(message, "List it under `exclude`.", table=name)
    needed = {*need.columns, *file.table.key}
    fields = [field for field in file.fields if field.name in needed]
    if select_list(fields) is None:
        message = f"{name} has so many numbers that a load cannot select them all at once."
        yield Problem(message, "List some of its columns under the table's `exclude`.", table=name)
    for field in fields:
        where = f"Column {field.name} of {name}"
        if field.masked:
            message = f"{where} has a mask, which may change what a load sees and does not apply to its journal."
            yield Problem(message, "List it under the table's `exclude`.", table=name)
        if not field.readable or (field.data_type == "DATE" and field.format not in DATE_FORMATS):
            what = "has a field procedure" if field.encoded else f"is a {field.data_type}"
            message = f"{where} {what}, which Tailrace cannot read from a journal."
            yield Problem(message, "List it under the table's `exclude`.", table=name)
            continue
        try:
            ebcdic.require_known(field.ccsid)
        except UsageError as error:
            yield Problem(f"{where}: {error.message}", f"{error.fix} `ccsids` gives a column another.", table=name)
        if field.ccsid == ebcdic.BINARY and field.data_type in ("CHAR", "VARCHAR"):
            fix = "If it holds text, give its CCSID under `ccsids`."
            yield Problem(f"{where} has CCSID 65535, so it is replicated as bytes.", fix, table=name, warning=True)
