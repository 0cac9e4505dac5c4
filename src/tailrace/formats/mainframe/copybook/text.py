"""A copybook's text as sentences of words, without comments, sequence numbers and what describes no data."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(r"""\*>.*|\w?"[^"]*"?|\w?'[^']*'?|[^\s"']+""")
_LISTING = re.compile(r"\s*(?:(?:EJECT|SKIP[123]|TITLE +'[^']*')\s*\.?|>>SOURCE .*)\s*", re.IGNORECASE)
_NO_DATA = re.compile(r"(FD|SD) .*|DATA DIVISION|[\w-]+ SECTION|EXEC SQL DECLARE .* END-EXEC")
_FREE_LEVEL = re.compile(r" {0,5}\d\d? +[^\s\d]")
_CHANGE_TAG = re.compile(r"(?=.{6} +\d\d? )\*+\w[^\s]* ")
"""Such as *CHG01 in the columns of the sequence number, before an entry."""
_CODE_WORD = re.compile(r"PIC(TURE)?|COMP(UTATIONAL)?(-\d)?|BINARY|PACKED-DECIMAL|OCCURS|SYNC|SEPARATE|.*\(\d+\).*")


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("*") and not _CHANGE_TAG.match(line)


def _is_fixed(lines: list[str]) -> bool:
    """In fixed format, columns 1 to 6 and from 73 on hold no code."""
    code = [line for line in lines if line.strip() and not _is_comment(line) and line[6:7] not in ("*", "/")]
    if code and _FREE_LEVEL.match(code[0]) and not re.match(r"\s*\d\d? ", code[0][7:]):
        return False
    return not any(_FREE_LEVEL.match(line[:7]) or line[6:7] not in " -Dd" for line in code)


def _is_overlong(line: str) -> bool:
    """An editor has pushed code past column 72. No sequence number ends in a full stop or reads like a clause."""
    if re.search(r"\.\s*$", line[:72]):
        return False
    beyond = (word[0].upper() for word in re.finditer(r"\S+", line) if word.end() > 72)
    # Code may also run right up to a sequence number.
    return not re.fullmatch(r"\w{5}\d{3}\s*", line[72:]) and any(
        w.endswith(".") or _CODE_WORD.fullmatch(w) for w in beyond
    )


def _code(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, each after a - if it continues the last, or else a blank."""
    lines = [line.expandtabs(4).replace("\xa0", " ") for line in re.split(r"\r\n|\r|\n", text.replace("\x1a", ""))]
    fixed = _is_fixed([line for line in lines if not _LISTING.fullmatch(line)])
    for number, line in enumerate(lines, 1):
        if fixed:
            is_marked_as_comment = line[6:7] in ("*", "/", "D", "d")
            kept = line[7:] if _is_overlong(line) else line[7:72]
        else:
            is_marked_as_comment = bool(re.match(r"[\d ]{6}[*/]", line))
            kept = line
        if is_marked_as_comment or _is_comment(line) or _LISTING.fullmatch(kept) or _LISTING.fullmatch(line):
            continue
        if fixed and line[6:7] == "-":
            yield number, "-" + kept.lstrip()
        else:
            yield number, " " + kept


def sentences(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line."""
    for line, words in _sentences(text):
        if not _NO_DATA.fullmatch(" ".join(words)) or {"PIC", "PICTURE"} & set(words):
            yield line, words


def _sentences(text: str) -> Iterator[tuple[int, list[str]]]:
    joined: list[tuple[int, list[str]]] = []
    for number, line in _code(text):
        if line[0] == "-" and joined:
            joined[-1][1][-1] = joined[-1][1][-1].rstrip()
            joined[-1][1].append(line[2:] if line[1:2] in "\"'" else line[1:])
        else:
            joined.append((number, [line]))
    words: list[str] = []
    first = 0
    for number, parts in joined:
        for token in _TOKEN.findall("".join(parts)):
            if token.startswith("*>"):
                break
            if not words:
                first = number
            ends = token.endswith(".") and not set(token) & set("\"'")
            if word := (token[:-1] if ends else token).rstrip(",;").upper().replace("COMPUTATIONAL", "COMP"):
                words.append(word)
            if ends and words:
                yield first, words
                words = []
    if words:
        yield first, words
