"""Parses the statements that LogMiner gives in SQL_REDO. Anything outside their grammar raises `RedoError`."""

import re
from types import EllipsisType
from typing import NamedTuple

Value = str | bytes | EllipsisType | None
"""The ellipsis is a value that LogMiner calls unsupported."""
Image = dict[str, Value]


class RedoError(ValueError):
    """Says where, and never what: the text is the user's data."""


class Redo(NamedTuple):
    where: Image
    assigned: Image
    """An insert's values, or an update's SET list."""


_TEXT = r"'[^']*+(?:''[^']*+)*+'"
_CALL = rf"[A-Z_]++\((?:{_TEXT}(?:, ?{_TEXT})*+)?\)"
_BARE = r"NULL|Unsupported(?: Type)?|[-+]?(?:\d++\.?\d*+|\.\d++)(?:[Ee][-+]?\d++)?|-?Inf|Nan|TRUE|FALSE"
_TERM = rf"(?:{_TEXT}|{_CALL}|{_BARE})"
# The first group takes the usual value, which needs no more work.
_VALUE = rf"(?:'([^']*+)'(?!'| ?\|\|)|(?:/\* JSON \*/ ?)?({_TERM}(?: ?\|\| ?{_TERM})*+))"
_TABLE = r'"[^"]++"\."[^"]++"(?: (?!set |where )\w++)?'
_COLUMN = r'(?:\w++\.)?(?:"([^"]++)"|ROWID)'

_INSERT = re.compile(rf'insert into {_TABLE} ?\(("[^"]++"(?:, ?"[^"]++")*+)\) values \(').match
_UPDATE = re.compile(rf"update {_TABLE} set ").match
_DELETE = re.compile(rf"delete from {_TABLE}( where |;?\s*\Z)").match
_LOCATOR = re.compile(rf'[^"\']*?\bselect "([^"]++)" into \w++ from {_TABLE} where ').match
_LONG_STRING = re.compile(rf"[^\"']*?\bStmt := ({_TEXT});").match
_BOUND = re.compile(rf"update {_TABLE} set {_COLUMN} = :\S++ where ").match
_XML = re.compile(rf'XML DOC BEGIN: +select "([^"]++)" from {_TABLE} where ').match
_XML_AS_TEXT = re.compile(rf"update {_TABLE} set {_COLUMN} = XMLType\(:1\) +where ").match
_NAMES = re.compile(r'"([^"]++)"').findall
_LISTED = re.compile(rf"{_VALUE}(, ?|\);?\s*\Z)").match
_ASSIGNMENT = re.compile(rf"{_COLUMN} = {_VALUE}(, ?| where |;?\s*\Z)").match
_CONDITION = re.compile(rf"{_COLUMN}(?: = {_VALUE}| IS NULL)( and | for update;|;?\s*\Z)").match
_TERMS = re.compile(_TERM).findall
_FIRST_TEXT = re.compile(_TEXT).search
_UNIT = re.compile(r"\\([0-9A-Fa-f]{4}|\\)?")
_AS_TEXT = {"TO_DATE", "TO_TIMESTAMP", "TO_TIMESTAMP_TZ", "TO_DSINTERVAL", "TO_YMINTERVAL"}
_EMPTY: dict[str, Value] = {"EMPTY_CLOB": "", "EMPTY_BLOB": b""}


def parse(sql: str) -> Redo:
    """An insert, update or delete, or the start of writing a large value. That counts as assigning it NULL."""
    if "XML" in sql and (found := _XML(sql) or _XML_AS_TEXT(sql)) and found[1]:
        return Redo(_conditions(sql, found.end()), {found[1]: None})
    if found := _UPDATE(sql):
        assigned: Image = {}
        at = found.end()
        follows = ","
        while follows.startswith(","):
            if not (found := _ASSIGNMENT(sql, at)) or not found[1]:
                raise _unreadable(at)
            name, plain, other, follows = found.groups()
            if plain is None:
                _put(assigned, name, other)
            else:
                assigned[name] = plain
            at = found.end()
        return Redo(_conditions(sql, at) if follows == " where " else {}, assigned)
    if found := _INSERT(sql):
        return Redo({}, _values(sql, found.end(), _NAMES(found[1])))
    if found := _DELETE(sql):
        return Redo(_conditions(sql, found.end()) if found[1] == " where " else {}, {})
    if found := _LOCATOR(sql):
        return Redo(_conditions(sql, found.end(), " for update;"), {found[1]: None})
    if found := _LONG_STRING(sql):
        update = found[1][1:-1].replace("''", "'")
        if (found := _BOUND(update)) and found[1]:
            return Redo(_conditions(update, found.end()), {found[1]: None})
    raise _unreadable(0)


def _unreadable(at: int) -> RedoError:
    return RedoError(f"the redo is not readable at character {at}")


def _values(sql: str, at: int, names: list[str]) -> Image:
    image: Image = {}
    follows = ","
    for name in names:
        if follows[0] != "," or not (found := _LISTED(sql, at)):
            raise _unreadable(at)
        plain, other, follows = found.groups()
        if plain is None:
            _put(image, name, other)
        else:
            image[name] = plain
        at = found.end()
    if follows[0] == ",":
        raise _unreadable(at)
    return image


def _conditions(sql: str, at: int, ending: str = "") -> Image:
    image: Image = {}
    follows = " and "
    while follows == " and ":
        if not (found := _CONDITION(sql, at)):
            raise _unreadable(at)
        name, plain, other, follows = found.groups()
        if name and other is None:
            image[name] = plain
        elif name:
            _put(image, name, other)
        at = found.end()
    if (follows == " for update;") != bool(ending):
        raise _unreadable(at)
    return image


def _put(image: Image, name: str, expression: str) -> None:
    if expression == "NULL":
        image[name] = None
    elif expression.startswith("Unsupported"):
        image[name] = ...
    else:
        terms = _TERMS(expression) if "||" in expression else [expression]
        values = [_term(term) for term in terms]
        if len(values) == 1 and not expression.startswith("UNISTR"):
            image[name] = values[0]
        elif all(term.startswith(("'", "UNISTR(")) for term in terms):
            try:  # Escapes are UTF-16 units, and a pair may straddle two calls.
                image[name] = "".join(map(str, values)).encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                raise RedoError("the redo has half of a surrogate pair") from None
        else:
            raise RedoError("the redo joins values that are not text")


def _term(term: str) -> Value:
    if term[0] == "'":
        return term[1:-1].replace("''", "'")
    function, called, _ = term.partition("(")
    if not called:
        return term
    found = _FIRST_TEXT(term)
    if not found:
        if function in _EMPTY:
            return _EMPTY[function]
        raise RedoError(f"the redo calls {function} with no value")
    text = found[0][1:-1].replace("''", "'")
    if function in _AS_TEXT:
        return text
    if function == "UNISTR":
        return _UNIT.sub(_unit, text)
    if function == "HEXTORAW" and re.fullmatch(r"(?:[0-9A-Fa-f]{2})*+", text):
        return bytes.fromhex(text)
    raise RedoError(f"the redo has a call of {function} that Tailrace cannot read")


def _unit(escape: re.Match[str]) -> str:
    if not escape[1]:
        raise RedoError("the redo has a broken escape")
    return "\\" if escape[1] == "\\" else chr(int(escape[1], 16))
