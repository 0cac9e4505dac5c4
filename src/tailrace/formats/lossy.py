"""Texts that a database would accept for a type, and then store as a different value."""

from tailrace.model.schema import Kind, Type

_ZONE = r":\d\d(\.\d*)? ?[-+Z]"


def lossy_pattern(type_: Type) -> str | None:
    """An RE2 pattern that is found in such a text: digits to round, or a time or a zone to drop."""
    match type_.kind:
        case Kind.INT | Kind.DECIMAL if type_.kind is Kind.INT or type_.precision is not None:
            return rf"{_finer_than(type_.scale or 0)}|\d[eExXoObB_]"
        case Kind.DATE:
            return ":"
        case Kind.TIME | Kind.TIMESTAMP:
            return f"{_finer_than(6 if type_.precision is None else type_.precision)}|{_ZONE}"
        case Kind.TIMETZ | Kind.TIMESTAMPTZ:
            return _finer_than(6 if type_.precision is None else type_.precision)
    return None


def _finer_than(digits: int) -> str:
    return rf"\.\d{{{max(digits, 0)}}}\d*[1-9]"
