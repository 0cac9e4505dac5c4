"""Reads an object's records: all of them by Bulk API 2.0, and some by SOQL."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tailrace.model.batch import Op, Rows
from tailrace.model.errors import TableError, TailraceError, Transient
from tailrace.model.schema import Column
from tailrace.model.source import CHUNK_BYTES
from tailrace.sources.salesforce.client import Client, Refused, decode
from tailrace.sources.salesforce.objects import Object, as_text, spell
from tailrace.sources.shared.columns import columns_named
from tailrace.sources.shared.polling import Found

log = logging.getLogger(__name__)

ID = re.compile(r"[0-9A-Za-z]{1,18}")
"""Only what matches this is put in a query as a record's id."""

_PAGE_RECORDS = 10_000
_IDS_AT_ONCE = 200
_FIELD_CHARACTERS = 7000
"""With the ids, and once encoded, this keeps a request under Salesforce's 16,384 bytes."""
_NOT_IN_BULK = ("INVALIDENTITY", "API_ERROR", "FEATURE_NOT_ENABLED")


def _pieces(rows: Rows) -> Iterator[Rows]:
    count = 1 + rows.nbytes // (CHUNK_BYTES // 2)
    return (rows.take(part) for part in np.array_split(np.arange(len(rows)), count) if len(part))


def _finished_job(client: Client, found: Object, soql: str) -> dict[str, Any] | None:
    """None if the Bulk API cannot serve this query, or has no quota left for it."""
    try:
        job: dict[str, Any] = decode(client.call("POST", "jobs/query", json={"operation": "queryAll", "query": soql}))
    except Refused as error:
        if error.code not in _NOT_IN_BULK:
            raise
        return None
    except Transient as error:
        if not re.search(r"\bLIMIT_EXCEEDED", error.message):
            raise
        return None
    pause = 0.05
    while job["state"] != "JobComplete":
        if job["state"] == "Aborted":
            raise Transient(f"The bulk query of {found.table.id} was aborted.")
        if job["state"] == "Failed":
            log.warning("The bulk query of %s failed, so it is loaded by REST.", found.table.id)
            return None
        pause = min(2 * pause, 30)
        client.pause(pause)
        job = client.get(f"jobs/query/{job['id']}")
    return job


def load(client: Client, found: Object, names: Sequence[str]) -> Iterator[Rows]:
    """A plain query would leave out archived tasks and events, as well as the recycle bin."""
    soql = f"SELECT {','.join(names)} FROM {found.table.id}"
    if found.soft_deletes:
        soql += " WHERE IsDeleted = false"
    job = _finished_job(client, found, soql)
    if not job:
        yield from (rows for op, rows in select(client, found, names, "") if op is Op.UPDATE)
        return
    page = {"maxRecords": str(_PAGE_RECORDS)}
    count = 0
    while page.get("locator") != "null":
        response = client.call("GET", f"jobs/query/{job['id']}/results", {"Accept": "text/csv"}, params=page)
        rows = _parse(response.content, columns_named(found.table, names))
        count += len(rows)
        yield from _pieces(rows)
        page["locator"] = response.headers.get("Sforce-Locator") or "null"
    if count != (expected := job.get("numberRecordsProcessed", count)):
        raise Transient(f"The bulk query of {found.table.id} found {expected:,} records, and {count:,} arrived.")


def _parse(content: bytes, columns: Sequence[Column]) -> Rows:
    names = [column.name for column in columns]
    if not content.strip():
        return Rows(0)
    try:
        table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names),
        )
    except (pa.ArrowInvalid, pa.ArrowKeyError):
        raise Transient("A page of a bulk query's result is not the CSV that was asked for.") from None
    texts = Rows.from_arrow(table)
    return Rows(len(texts), {column.name: spell(texts.column(column.name), column) for column in columns})


def _rows(records: Sequence[dict[str, Any]], columns: Sequence[Column]) -> Rows:
    try:
        return Rows(len(records), {c.name: spell(as_text([record[c.name] for record in records]), c) for c in columns})
    except KeyError as error:
        raise TableError(f"Salesforce left field {error} out of its answer.") from None


def _groups(names: Sequence[str]) -> list[list[str]]:
    """Splits the fields, without Id, into as many lists as it takes for each to fit in a request."""
    groups: list[list[str]] = [[]]
    size = 0
    for name in names:
        if name == "Id":
            continue
        if size > _FIELD_CHARACTERS:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += len(name) + 3
    return groups


def _query(client: Client, found: Object, names: Sequence[str], where: str) -> Iterator[list[dict[str, Any]]]:
    fields = ["Id", *names]
    if found.soft_deletes:
        fields.append("IsDeleted")
    soql = f"SELECT {','.join(fields)} FROM {found.table.id}"
    return client.query(f"{soql} WHERE {where}" if where else soql)


def select(client: Client, found: Object, names: Sequence[str], where: str) -> Iterator[Found]:
    first, *more = _groups(names)
    for page in _query(client, found, [] if more else first, where):
        if more:
            yield from reread(client, found, names, [record["Id"] for record in page])
        else:
            yield from _gone_and_alive(found, names, [record["Id"] for record in page], page)


def reread(client: Client, found: Object, names: Sequence[str], ids: Sequence[str]) -> Iterator[Found]:
    """These records as they are now, whatever was said of them."""
    if not all(ID.fullmatch(id_) for id_ in ids):
        raise TailraceError(f"Salesforce named a record of {found.table.id} by something that is not an id.")
    ids = list(dict.fromkeys(ids))
    for start in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[start : start + _IDS_AT_ONCE]
        where = "Id IN ('" + "','".join(some) + "')"
        parts = []
        for group in _groups(names):
            pages = _query(client, found, group, where)
            parts.append({record["Id"]: record for page in pages for record in page})
        whole = [id_ for id_ in parts[0] if all(id_ in part for part in parts)]
        records = [{name: value for part in parts for name, value in part[id_].items()} for id_ in whole]
        yield from _gone_and_alive(found, names, some, records)


def _gone_and_alive(
    found: Object, names: Sequence[str], ids: Sequence[str], records: Sequence[dict[str, Any]]
) -> Iterator[Found]:
    alive = [record for record in records if not record.get("IsDeleted")]
    kept = {record["Id"] for record in alive}
    if gone := [id_ for id_ in ids if id_ not in kept]:
        yield Op.DELETE, Rows(len(gone), {"Id": as_text(gone)})
    for rows in _pieces(_rows(alive, columns_named(found.table, names))):
        yield Op.UPDATE, rows
