"""Translates a MySQL column's type and default, where PostgreSQL has the same thing."""

import re
from dataclasses import dataclass
from decimal import Decimal

from tailrace.drivers.mysql.types import family
from tailrace.drivers.postgres.connection import literal, quote
from tailrace.migration.mysql.definitions import Part, text_of
from tailrace.model.schema import Kind, Type
from tailrace.sources.mysql.ddl.tokens import Words, tokens

_NUMBER = re.compile(r"-?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_REAL_DATE = re.compile(r"(?!0000)\d{4}-(?!00)\d\d-(?!00)\d\d")
_NOW = ("CURRENT_TIMESTAMP", "NOW", "LOCALTIME", "LOCALTIMESTAMP")
_NUMERIC_KINDS = (Kind.INT, Kind.DECIMAL, Kind.FLOAT)
_AFTER_DEFAULT = ("ON", "COMMENT", "CHECK", "INVISIBLE", "AUTO_INCREMENT", "NOT", "NULL", "")


class Untranslatable(Exception):
    """The message says why, and quotes no value."""


@dataclass(frozen=True)
class Retyping:
    """A type that suits the application better than the one that the task would give the column."""

    name: str
    """This is `boolean`, `bigint` or `enum`."""
    labels: tuple[str, ...] = ()


def is_flag(type_: Type) -> bool:
    return str(type_).split()[0] in ("tinyint(1)", "bit(1)")


def enum_labels(type_: Type) -> tuple[str, ...]:
    if family(type_) != "enum":
        return ()
    return tuple(text_of(word) for word in tokens(str(type_)) if word.startswith("'"))


def comment_of(column: Part) -> str | None:
    words = column.words
    return text_of(words.take()) if words.skip_to("COMMENT") else None


def default_of(column: Part, type_: Type, schema: str) -> str | None:
    """Returns an expression for PostgreSQL. A constant is a bare literal, so that it suits a retyped column too."""
    words = column.words
    if not words.skip_to("DEFAULT"):
        # MySQL gives such a column its first label.
        labels = enum_labels(type_) if column.words.has("NOT NULL") else ()
        return literal(labels[0]) if labels else None
    if words.skip("NULL"):
        return None
    expression: list[str] = []
    while words.peek() not in _AFTER_DEFAULT:
        expression += words.item()
    while expression[0] == "(" and list(Words(expression).item()) == expression:
        expression = expression[1:-1]
    if expression[0].startswith("_") and len(expression) == 2:
        # This names the character set of the string that follows.
        expression = expression[1:]
    if _NUMBER.fullmatch("".join(expression)):
        return _constant("".join(expression), type_)
    if len(expression) == 1 and expression[0].startswith("'"):
        return _constant(text_of(expression[0]), type_)
    if len(expression) == 2 and expression[0] == "b":
        return _constant(str(int(text_of(expression[1]) or "0", 2)), type_)
    return _function(expression, type_, schema)


def _constant(text: str, type_: Type) -> str:
    if type_.kind in _NUMERIC_KINDS and _NUMBER.fullmatch(text):
        return literal(str(int(Decimal(text))) if type_.kind is Kind.INT else text)
    if type_.kind in (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        if not _REAL_DATE.match(text):
            raise Untranslatable("PostgreSQL has no such date")
        # The definition was read in UTC.
        return literal(f"{text}+00" if type_.kind is Kind.TIMESTAMPTZ else text)
    if type_.kind is Kind.BINARY:
        if not text.isascii() or "?" in text:
            raise Untranslatable("the source's catalog cannot show its bytes")
        return literal(f"\\x{text.encode().hex()}")
    if "\0" in text or type_.kind in _NUMERIC_KINDS:
        raise Untranslatable("the column cannot hold it on PostgreSQL")
    return literal(text)


def _function(expression: list[str], type_: Type, schema: str) -> str:
    words = Words(expression)
    name = words.take().upper()
    arguments = words.group()
    if not words:
        if name in _NOW and type_.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            now = "LOCALTIMESTAMP" if type_.kind is Kind.TIMESTAMP else "CURRENT_TIMESTAMP"
            # PostgreSQL rounds to the column's digits, which could put the time in the future.
            return now if type_.precision else f"date_trunc('second', {now})"
        if name in (*_NOW, "CURDATE", "CURRENT_DATE") and type_.kind is Kind.DATE:
            return "CURRENT_DATE"
        if name == "UUID" and type_.kind in (Kind.UUID, Kind.TEXT):
            return "gen_random_uuid()"
        if name == "NEXTVAL":
            return f"nextval({literal(quote(schema, arguments[0].name()))})"
        if name in ("JSON_ARRAY", "JSON_OBJECT") and not arguments:
            return "'[]'" if name == "JSON_ARRAY" else "'{}'"
    raise Untranslatable("it is an expression in MySQL's SQL")
