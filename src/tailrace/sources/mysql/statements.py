"""What a statement in the binlog may have done to tables' rows. Whatever is not known to be harmless counts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tailrace.model.schema import TableName

# The server runs what is inside /*! */, so only that opening is passed over.
_TOKEN = re.compile(
    r"""/\*M?!\d* | \*/ | /\*.*?\*/ | (?:--\s|\#)[^\n]*
      | ( `(?:[^`]|``)*` | "(?:[^"\\]|\\.|"")*" | '(?:[^'\\]|\\.|'')*' | [\w$\x80-\U0010ffff]+ | \S )""",
    re.VERBOSE | re.DOTALL,
)
_NO_ROWS = {"ANALYZE", "FLUSH", "GRANT", "INSTALL", "OPTIMIZE", "REVOKE", "SET", "UNINSTALL"}
_DEFINITIONS = {"ALTER", "CREATE", "DROP", "RENAME", "REPAIR", "TRUNCATE"}
_MODIFIERS = {"ONLINE", "OFFLINE", "IGNORE", "OR", "REPLACE", "NO_WRITE_TO_BINLOG", "LOCAL"}
# Clauses of ALTER TABLE that leave the values of existing columns as they are. ADD is judged by `harmless`.
_HARMLESS = re.compile(
    r"""ADD\b .* | (DROP|RENAME|ALTER) \s (INDEX|KEY|CHECK)\b .* | (EN|DIS)ABLE \s KEYS | FORCE | (NO)?WAIT
      | (ALGORITHM|LOCK|COMMENT|AUTO_INCREMENT|ROW_FORMAT|KEY_BLOCK_SIZE|STATS_\w+) (\s=)? \s \S+
      | ENGINE (\s=)? \s INNODB | (ANALYZE|OPTIMIZE|REBUILD) \s PARTITION \s \S+""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Effect:
    changed: Sequence[TableName] = ()
    emptied: TableName | None = None
    dropped_database: str | None = None
    writes: bool = False
    """It writes rows that the log does not give, and through triggers and views they may be in any table."""


def tokens(text: str) -> Iterator[str]:
    return (match[1] for match in _TOKEN.finditer(text) if match[1])


def unquoted(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token


def effect_of(text: str, database: str) -> Effect:
    """`database` is the connection's default."""
    first = next(tokens(text), "").upper()
    if first not in _NO_ROWS | _DEFINITIONS:
        return Effect(writes=bool(first))
    parts = list(tokens(text))
    words = [part.upper() for part in parts]
    if words[:2] == ["SET", "STATEMENT"] and "FOR" in words:
        return effect_of(" ".join(parts[words.index("FOR") + 1 :]), database)
    if first in _NO_ROWS:
        return Effect()

    def name_at(at: int) -> tuple[TableName, int]:
        at += 2 * (words[at : at + 2] == ["IF", "EXISTS"])
        if parts[at + 1 : at + 2] == ["."]:
            return TableName(unquoted(parts[at]), unquoted(parts[at + 2])), at + 3
        return TableName(database, unquoted(parts[at])), at + 1

    def names_after(start: int, *keywords: str) -> list[TableName]:
        return [name_at(at + 1)[0] for at in range(start, len(words) - 1) if words[at] in keywords]

    if first == "TRUNCATE":
        return Effect(emptied=name_at(1 + (words[1] == "TABLE"))[0])
    at = next(at for at in range(1, len(words)) if words[at] not in _MODIFIERS)
    modifiers, subject = words[1:at], words[at]
    if first == "CREATE" and "REPLACE" not in modifiers:
        return Effect()
    if subject in ("DATABASE", "SCHEMA") and first != "ALTER":
        return Effect(dropped_database=name_at(at + 1)[0].name)
    if subject not in ("TABLE", "TABLES"):
        return Effect()
    table, end = name_at(at + 1)
    if first == "CREATE":
        return Effect([table])
    if first != "ALTER":
        return Effect([table, *names_after(end, ",", "TO")])
    # With IGNORE, a new unique index deletes rows.
    if "IGNORE" not in modifiers and all(map(_HARMLESS.fullmatch, _clauses(words[end:]))):
        return Effect()
    renames = [at for at in range(end, len(words) - 1) if words[at] == "RENAME"]
    renames = [at for at in renames if words[at + 1] not in ("COLUMN", "INDEX", "KEY")]
    others = [name_at(at + 1 + (words[at + 1] in ("TO", "AS", "=")))[0] for at in renames]
    return Effect([table, *others, *names_after(end, "TABLE")])


def _clauses(words: Sequence[str]) -> Iterator[str]:
    """Without what is in parentheses or quotes."""
    clause: list[str] = []
    depth = 0
    for word in (*words, ","):
        depth += (word == "(") - (word == ")")
        if depth == 0 and word in (",", ";"):
            if clause:
                yield " ".join(clause)
            clause = []
        elif depth == 0:
            clause.append("_" if word[0] in "`'\"" else word)
