"""Reads a COBOL copybook into a tree of items with their offsets."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tailrace.formats.mainframe.copybook.picture import MAX_RECORD_BYTES, USAGES, Picture, read_picture
from tailrace.formats.mainframe.copybook.text import sentences
from tailrace.model.errors import UsageError
from tailrace.model.names import suggest

MAX_BYTES = 4 << 20
MAX_ITEMS = 20_000
MAX_NESTED_OCCURS = 7

_TEXT_FIX = "Save the copybook as UTF-8 or ASCII. From a mainframe, transfer it as text, not in binary."
_NAME = re.compile(r"[\w:#@$(][\w:#@$()-]{0,99}")
_NOISE = {"IS", "ARE", "USAGE", "SIGN", "CHARACTER", "TIMES", "ON", "WHEN", "GLOBAL", "EXTERNAL", "LEFT", "RIGHT"}
_NOISE |= {"JUST", "JUSTIFIED", "ZERO", "ZEROS", "ZEROES", "VOLATILE"}
_WITH_NAMES = {"VALUE", "VALUES", "INDEXED", "ASCENDING", "DESCENDING"}
_CLAUSES = {"PIC", "PICTURE", "REDEFINES", "OCCURS", "DEPENDING", "LEADING", "TRAILING", "SEPARATE", "BLANK", "SYNC"}
_CLAUSES |= {"SYNCHRONIZED", "USAGE", "SIGN", "JUST", "JUSTIFIED", *USAGES, *_WITH_NAMES}


@dataclass(eq=False)
class Item:
    name: str
    """With _ for -. Empty for a FILLER."""
    level: int = 0
    line: int = 0
    clauses: dict[str, str] = field(default_factory=dict)
    children: list["Item"] = field(default_factory=list)
    parent: "Item | None" = field(default=None, repr=False)
    picture: Picture | None = None
    occurs: int = 0
    """The most occurrences; 0 if it is not a table."""
    counter: "Item | None" = None
    redefines: "Item | None" = None
    """The first of the items that share these bytes."""
    overlaid: bool = False
    offset: int = 0
    """From the start of the record, with every table full."""
    size: int = 0
    """Of one occurrence."""
    varies: bool = False
    """It is, or holds, a table with DEPENDING ON."""

    @property
    def span(self) -> int:
        return self.size * max(self.occurs, 1)

    def walk(self) -> Iterator["Item"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def ancestry(self) -> Iterator["Item"]:
        """Itself first."""
        yield self
        if self.parent:
            yield from self.parent.ancestry()

    def matches(self, path: str) -> list["Item"]:
        """The items called NAME, or GROUP.NAME."""
        *groups, name = spelled(path).split(".")
        found = (item for item in self.walk() if item.name == name and name)
        return [item for item in found if set(groups) <= {above.name for above in item.ancestry()}]

    def find(self, path: str, option: str) -> "Item":
        if not (found := self.matches(path)):
            hint = suggest(spelled(path), (item.name for item in self.walk()))
            raise UsageError(f"`{option}`: the copybook has no {path}.", hint)
        if len({(item.offset, item.size, item.picture) for item in found}) > 1:
            raise UsageError(f"`{option}`: the copybook has several items called {path}.", "Write GROUP.NAME.")
        return found[0]


class _Fault(Exception):
    def __init__(self, item: Item, reason: str) -> None:
        super().__init__(f"line {item.line}: {item.name + ': ' if item.name else ''}{reason}")


def spelled(name: str) -> str:
    return name.strip().upper().replace("-", "_").replace(":", "")


def read_copybook(path: Path) -> Item:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the copybook {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a copybook.")
    # Comments may be in any code page. Anywhere else, a byte that is not UTF-8 makes a word that is refused.
    return parse_copybook(content.decode("utf-8-sig", "surrogateescape"), str(path))


def parse_copybook(text: str, where: str = "The copybook") -> Item:
    """The record. Several 01 levels become its children, all over the same bytes."""
    try:
        root = _tree(sentences(text))
        _place(root, 0, {}, 0)
        _link_counters(root)
    except _Fault as fault:
        message = f"{where}, {fault}" + ("" if str(fault).endswith("?") else ".")
        raise UsageError(message, _TEXT_FIX if re.search(r"\\(udc|x00)", str(fault)) else "") from None
    if not any(item.name and item.picture for item in root.walk()):
        raise UsageError(f"{where} describes no field.", "It should have lines such as `05 NAME PIC X(10).`")
    while len(root.children) == 1 and root.children[0].children and root.children[0].level == 1 and not root.level:
        if root.children[0].occurs:
            break
        root = root.children[0]
        root.parent = None
    return root


def _item(line: int, sentence: list[str]) -> Item | None:
    words = deque(sentence)
    item = Item("", line=line)
    level = words.popleft()
    if level in ("COPY", "++INCLUDE", "-INC") or sentence[:3] == ["EXEC", "SQL", "INCLUDE"]:
        what = "COPY" if level == "COPY" else "INCLUDE"
        raise _Fault(item, f"{what} is not followed; put the copied text in its place")
    if not re.fullmatch(r"[0-9]{1,2}", level) or int(level) not in (*range(1, 50), 66, 77, 88):
        raise _Fault(item, f"expected a level number from 01 to 49, 66, 77 or 88, and found {level[:40]!r}")
    item.level = 1 if level == "77" else int(level)
    if level in ("66", "88"):  # They name values and ranges, and take no bytes.
        if {"PIC", "PICTURE"} & set(words):
            raise _Fault(item, "its full stop is missing")
        return None
    if words and words[0] not in _CLAUSES:
        if not _NAME.fullmatch(name := words.popleft()):
            raise _Fault(item, f"{name[:40]!r} is not a name")
        item.name = "" if name == "FILLER" else spelled(name)

    def note(clause: str, value: str = "yes") -> None:
        if clause in item.clauses:
            raise _Fault(item, f"it has {clause} twice; is a full stop missing?")
        item.clauses[clause] = value

    def operand(after: str) -> str:
        while words and words[0] in ("IS", "ON"):
            words.popleft()
        if not words:
            raise _Fault(item, f"something must follow {after}")
        return words.popleft()

    while words:
        word = words.popleft()
        if word in ("PIC", "PICTURE", "REDEFINES", "OCCURS", "DEPENDING"):
            value = operand(word)
            while words and (word, words[0]) in (("OCCURS", "TO"), ("DEPENDING", "OF"), ("DEPENDING", "IN")):
                value = operand(words.popleft()) + ("" if word == "OCCURS" else f".{value}")
            note(word.replace("PICTURE", "PIC"), value)
        elif word in USAGES:
            note("USAGE", word)
        elif word in ("LEADING", "TRAILING"):
            note("SIGN", word)
        elif word in ("SEPARATE", "BLANK", "SYNC", "SYNCHRONIZED"):
            note(word.replace("SYNCHRONIZED", "SYNC"))
        elif word in _WITH_NAMES:
            if word.startswith("VALUE"):
                operand(word)
            while words and words[0] not in _CLAUSES and not re.match(r"\d+$|COMP-", words[0]):
                words.popleft()
        elif word not in _NOISE:
            hint = "is a full stop missing before it?" if word.isdigit() else "Tailrace does not know this clause"
            raise _Fault(item, f"unexpected {word[:40]!r}; {hint}")
    if "OCCURS" in item.clauses:
        if not re.fullmatch(r"[0-9]{1,18}", item.clauses["OCCURS"]) or not int(item.clauses["OCCURS"]):
            raise _Fault(item, "OCCURS needs a whole number above zero")
        item.occurs = int(item.clauses["OCCURS"])
    elif "DEPENDING" in item.clauses:
        raise _Fault(item, "DEPENDING ON needs OCCURS")
    return item


def _tree(entries: Iterator[tuple[int, list[str]]]) -> Item:
    root = Item("", line=1)
    parent = root
    for nth, (line, words) in enumerate(entries):
        if nth >= MAX_ITEMS:
            raise _Fault(Item("", line=line), f"a copybook has at most {MAX_ITEMS:,} entries")
        if item := _item(line, words):
            while parent.parent and parent.level >= item.level:
                parent = parent.parent
            if "PIC" in parent.clauses:
                raise _Fault(parent, "it has a PIC and also fields under it")
            item.parent = parent
            parent.children.append(item)
            parent = item
    return root


def _alignment(item: Item) -> int:
    picture = item.picture
    if not picture or picture.form not in ("binary", "float") or not any("SYNC" in i.clauses for i in item.ancestry()):
        return 1
    return picture.size if picture.form == "float" else min(picture.size, 4)


def _place(item: Item, offset: int, inherited: dict[str, str], tables: int) -> None:
    clauses = inherited | item.clauses
    tables = tables + bool(item.occurs)
    if tables > MAX_NESTED_OCCURS:
        raise _Fault(item, f"OCCURS may be nested {MAX_NESTED_OCCURS} deep")
    if item.level and not item.children:
        # A group's SIGN clause is for its signed fields only.
        sign = clauses if clauses.get("PIC", "").startswith("S") and "SIGN" not in item.clauses else item.clauses
        try:
            usage = clauses.get("USAGE", "DISPLAY")
            leading = sign.get("SIGN") == "LEADING"
            item.picture = read_picture(clauses.get("PIC", ""), usage, leading, "SEPARATE" in sign, "BLANK" in clauses)
        except ValueError as error:
            raise _Fault(item, str(error)) from None
        item.offset = offset + -offset % _alignment(item)
        item.size = item.picture.size
    else:
        passed: dict[str, str] = {
            name: value for name, value in clauses.items() if name in ("USAGE", "SIGN", "SEPARATE")
        }
        item.offset = offset
        end = offset
        sharing = list[Item]()
        for child in item.children:
            if sharing and (child.level == 1 or "REDEFINES" in child.clauses):
                if child.level != 1 and spelled(child.clauses["REDEFINES"]) not in (other.name for other in sharing):
                    raise _Fault(child, f"it redefines {child.clauses['REDEFINES'][:40]}, which is not just before it")
                child.redefines = sharing[0]
                child.overlaid = True
                sharing[0].overlaid = True
            elif "REDEFINES" in child.clauses and item.level:  # The first entry may redefine something of its program.
                raise _Fault(child, f"it redefines {child.clauses['REDEFINES'][:40]}, which is not just before it")
            _place(child, child.redefines.offset if child.redefines else end, passed, tables)
            if child.redefines:
                sharing.append(child)
            else:
                sharing = [child]
            end = max(end, child.offset + child.span)
        item.size = end - offset
        if item.occurs:
            item.size += -item.size % max(map(_alignment, item.walk()))
        _rename_repeats(item.children)
    item.varies = "DEPENDING" in item.clauses or any(child.varies for child in item.children)
    if item.offset + item.span > MAX_RECORD_BYTES:
        raise _Fault(item, f"the record would be longer than {MAX_RECORD_BYTES:,} bytes, the limit")


def _rename_repeats(items: list[Item]) -> None:
    taken = {item.name for item in items}
    last = dict[str, int]()
    for item in items:
        if not item.name:
            continue
        if (name := item.name) in last:
            last[name] = next(number for number in count(last[name] + 1) if f"{name}_{number}" not in taken)
            item.name = f"{name}_{last[name]}"
        last.setdefault(name, 1)


def _link_counters(root: Item) -> None:
    earlier: dict[str, list[Item]] = {}
    for item in root.walk():
        if path := item.clauses.get("DEPENDING"):
            *groups, name = spelled(path).split(".")
            above = set(item.ancestry())
            for found in reversed(earlier.get(name, ())):
                line = list(found.ancestry())
                within_reach = all(group in above for group in line if group.occurs)
                if within_reach and set(groups) <= {group.name for group in line}:
                    item.counter = found
                    break
            picture = item.counter.picture if item.counter else None
            if not picture or picture.form not in ("zoned", "packed", "binary") or picture.scale or picture.digits > 18:
                raise _Fault(item, f"it depends on {path[:40]}, which must be a whole number earlier in the record")
        earlier.setdefault(item.name, []).append(item)
