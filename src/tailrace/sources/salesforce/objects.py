"""The org's objects as tables, and their values as canonical text."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tailrace.drivers import spelling
from tailrace.model.errors import TableError, UsageError
from tailrace.model.names import suggest
from tailrace.model.schema import BIGINT, BOOL, TEXT, Column, Kind, Table, TableName, Type
from tailrace.sources.salesforce.client import Client, decode
from tailrace.sources.shared.columns import signature_of

SCHEMA = "salesforce"
CURSORS = ("SystemModstamp", "LastModifiedDate", "CreatedDate")

_FRESH_SECONDS = 300
_TYPES = {
    "boolean": BOOL,
    "int": BIGINT,
    "long": BIGINT,
    # The API stores more decimals than a field declares.
    "currency": Type(Kind.DECIMAL, 28, 8),
    "double": Type(Kind.FLOAT, 64),
    "percent": Type(Kind.FLOAT, 64),
    "date": Type(Kind.DATE),
    "time": Type(Kind.TIME, 3),
    "datetime": Type(Kind.TIMESTAMPTZ, 3),
}
_COMPOUND = ("address", "location")


@dataclass(frozen=True)
class Object:
    table: Table
    cursor: str
    """The field that says when a record last changed, if any."""
    soft_deletes: bool
    lists_deletes: bool
    left_out: tuple[str, ...]
    formulas: frozenset[str]
    """These fields change without a new SystemModstamp."""


class Objects:
    """Describing costs API calls, so it is done again only when the org says that something has changed."""

    def __init__(self, client: Client, names: Sequence[str], with_formulas: bool) -> None:
        self._client = client
        self._names = names
        self._with_formulas = with_formulas
        self._known: dict[str, Object] = {}
        self._described = ""
        self._due_at = 0.0
        self._lock = threading.Lock()

    def forget(self) -> None:
        self._due_at = 0
        self._described = ""

    def all(self) -> dict[str, Object]:
        with self._lock:
            if time.monotonic() >= self._due_at:
                since = {"If-Modified-Since": self._described} if self._described else {}
                response = self._client.call("GET", "sobjects", since)
                if response.status_code != 304:
                    names = self._choose(decode(response)["sobjects"])
                    self._known = {name: self._describe(name) for name in names}
                    self._described = response.headers.get("date", "")
                self._due_at = time.monotonic() + _FRESH_SECONDS
            return self._known

    def _describe(self, name: str) -> Object:
        return _object(self._client.get(f"sobjects/{name}/describe"), self._with_formulas)

    def _choose(self, listed: Sequence[dict[str, Any]]) -> list[str]:
        queryable = {each["name"].casefold(): each for each in listed if each["queryable"]}
        if not self._names:
            return [each["name"] for each in queryable.values() if each["replicateable"] and each["layoutable"]]
        for name in self._names:
            if name.casefold() not in queryable and not self._known:
                hint = suggest(name, (each["name"] for each in queryable.values()))
                raise UsageError(f"The org has no object {name} that this user can query.", hint)
        return [queryable[name.casefold()]["name"] for name in self._names if name.casefold() in queryable]


def _object(facts: dict[str, Any], with_formulas: bool) -> Object:
    formulas = frozenset(field["name"] for field in facts["fields"] if field.get("calculatedFormula"))
    columns = []
    left_out = []
    for field in facts["fields"]:
        if (field["name"] in formulas and not with_formulas) or field["type"] == "base64":
            left_out.append(field["name"])
        elif field["type"] not in _COMPOUND and field["name"] != "IsDeleted":
            # A field that is not nillable can still be empty in old records.
            columns.append(Column(field["name"], _TYPES.get(field["type"], TEXT), field["name"] != "Id"))
    names = [field["name"] for field in facts["fields"]]
    key = ("Id",) if "Id" in names else ()
    signature = signature_of(columns)
    table = Table(
        facts["name"],
        TableName(SCHEMA, facts["name"]),
        tuple(columns),
        key=key,
        primary_key=key,
        inexact=True,
        signature=signature,
        unordered=True,
    )
    cursors = CURSORS[:2] if facts["updateable"] else CURSORS
    cursor = next((name for name in cursors if name in names), "")
    return Object(table, cursor, "IsDeleted" in names, facts["replicateable"], tuple(left_out), formulas)


def spell(texts: pa.Array, column: Column) -> pa.Array:
    """From the Bulk API's text, which is also that of JSON values. Salesforce has no empty text."""
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    kind = column.type.kind
    if kind in (Kind.TEXT, Kind.DATE):
        return texts
    if kind is Kind.BOOL:
        return pc.replace_substring_regex(texts, "^(t)rue$|^(f)alse$", r"\1\2")
    if kind in (Kind.TIME, Kind.TIMESTAMPTZ):
        texts = pc.replace_substring(texts, "T", " ")
        texts = pc.replace_substring_regex(texts, r"(Z|\+0000)$", "" if kind is Kind.TIME else "+00")
    try:
        return spelling.spell(texts.to_pylist(), column.type)
    except (ArithmeticError, ValueError):
        fix = "List the field under the table's `exclude`."
        raise TableError(f"Field {column.name} holds a value that is not a number.", fix) from None


def as_text(values: Sequence[Any]) -> pa.Array:
    """Returns JSON values as the Bulk API would write them."""
    return pa.array([_text(value) for value in values], pa.string())


def _text(value: Any) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if value is None else str(value)
