"""Picks out of stored DDL what no pragma tells. The pieces stay the user's own text."""

import re

_TOKEN = re.compile(
    r"""(?sx) --[^\n]* | /\*.*?(?:\*/|\Z) | [xX]?'(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*` | \[[^\]]*\]
    | \.?[0-9][\w.]* | [\w$\x80-\U0010ffff]+ | \s+ | ."""
)
_CONSTANTS = ("null", "true", "false", "current_time", "current_date", "current_timestamp")


def _tokens(sql: str) -> list[str]:
    return [" " if token.startswith(("--", "/*")) else token for token in _TOKEN.findall(sql)]


def _unquoted(token: str) -> str:
    if token[0] == "[":
        return token[1:-1]
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '"`' else token


def words(sql: str) -> set[str]:
    """Whatever could name a column, in lower case."""
    return {_unquoted(token).lower() for token in _tokens(sql)}


def split_list(sql: str) -> tuple[list[str], str]:
    """The terms of a CREATE INDEX or columns of a CREATE TABLE, and an index's condition without table names."""
    tokens = iter(_tokens(sql))
    depth = 0
    terms = [""]
    while next(tokens) != "(":
        pass
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if depth < 0:
            break
        if token == "," and not depth:
            terms.append("")
        else:
            terms[-1] += token
    condition: list[str] = []
    for token in tokens:
        if token == ".":
            while condition.pop().isspace():
                pass
        else:
            condition.append(token)
    terms = [re.sub(r"(?i)(?<![\w$])(asc|desc)$", "", term.strip()).strip() for term in terms]
    return terms, "".join(condition).strip()[len("where") :].strip()


def module_of(sql: str) -> tuple[str, list[str]]:
    """Of a CREATE VIRTUAL TABLE: its module in lower case, and the module's arguments."""
    tokens = [token for token in _tokens(sql) if not token.isspace()]
    if "(" not in tokens:
        return _unquoted(tokens[-1]).lower(), []
    return _unquoted(tokens[tokens.index("(") - 1]).lower(), split_list(sql)[0]


def default_value(sql: str) -> str:
    """As an expression. In DEFAULT, a lone name is a string."""
    if len(_tokens(sql)) == 1 and not re.match(r"[xX]?'|[0-9.]", sql) and sql.lower() not in _CONSTANTS:
        return "'{}'".format(_unquoted(sql).replace("'", "''"))
    return "".join(_tokens(sql))
