"""A copybook together with the user's options: which items are decoded, as what, and in which records."""

import re
from dataclasses import dataclass
from itertools import count

from tailrace.formats.mainframe import ebcdic
from tailrace.formats.mainframe.copybook.tree import Item
from tailrace.formats.mainframe.numbers import binary_digits
from tailrace.formats.mainframe.options import RecordOptions
from tailrace.model.errors import UsageError
from tailrace.model.schema import TEXT, Kind, Type

SKIP = "skip"


@dataclass(frozen=True)
class Member:
    item: Item
    name: str
    """Empty if it is decoded only for a count that it holds, or to learn its length."""
    type: Type | None = None
    """Of a field."""
    members: tuple["Member", ...] = ()
    choice: int | None = None
    """It is there only in the records that have this layout."""
    doubtful: bool = False
    """It shares its bytes with another item, and nothing says which of them a record means."""

    @property
    def named(self) -> list["Member"]:
        return [member for member in self.members if member.name]


def _require_text(root: Item, options: RecordOptions) -> None:
    """A byte of anything else may look like a line end."""
    if options.ccsid in ebcdic.UTF_16:
        raise UsageError("`recfm: lines` does not read UTF-16.", "Save the file as UTF-8, and set `ccsid` to 1208.")
    for item in root.walk():
        if item.picture and item.picture.form in ("packed", "binary", "float"):
            message = f"`recfm: lines` is for text, and {item.name or 'a FILLER'} is a {item.picture.form} number."
            raise UsageError(message, "If a line end follows each fixed record, add a FILLER for it to the copybook.")


class Layout:
    def __init__(self, root: Item, options: RecordOptions) -> None:
        self.root = root
        self.options = options
        self.short = options.odo == "short" if options.odo else options.recfm != "f"
        self.counters = {item.counter for item in root.walk() if item.counter}
        self._ccsids = {root.find(name, "ccsids"): ccsid for name, ccsid in options.ccsids.items()}
        for ccsid in (options.ccsid, *options.ccsids.values()):
            ebcdic.require_known(ccsid)
        if options.lrecl and options.recfm != "f":
            raise UsageError("`lrecl` is for fixed records only.")
        if options.recfm == "lines":
            _require_text(root, options)
        if bool(options.layout_field) != bool(options.layouts) and options.recfm != "ims":
            raise UsageError("`layout_field` and `layouts` go together.", "One names a field, the other its values.")
        if options.count_all and not options.count_field:
            raise UsageError("`count_all` needs a `count_field`.")
        if options.recfm == "f" and not options.odo:
            self._require_no_field_in_doubt()
        self.choices: list[Item] = []
        chosen = {value: self._choice(name) for value, name in self._layouts().items()}
        self.selector = self._fixed_field(options.layout_field, "layout_field")
        self.count_field = self._fixed_field(options.count_field, "count_field")
        self.by_value = {self._canonical(value): choice for value, choice in chosen.items()}
        if self.count_field and not set(self.count_field.ancestry()) & set(self.choices):
            raise UsageError("`count_field` must lie in a group that `layouts` names, the header's or trailer's.")
        self._chosen = {item for choice in self.choices for item in choice.ancestry()}
        self._chosen |= set(self.selector.ancestry()) if self.selector else set()
        self._decided = {item.redefines or item for item in self._chosen}
        self.record = self._member(root)

    def _require_no_field_in_doubt(self) -> None:
        """In fixed records, some programs move the fields after a table with DEPENDING ON, and others do not."""
        for table in self.root.walk():
            if not table.counter:
                continue
            end = table.offset + table.span
            if any(item.name and item.picture and item.offset >= end for item in self._beside(table)):
                raise UsageError(
                    f"Fields follow {table.name or 'a table'}, which has DEPENDING ON, so they may lie in two places.",
                    "Set `odo` to short if they move up, as IBM's compilers have them, or to full if they never move.",
                )

    def _layouts(self) -> dict[str, str]:
        if self.options.layouts or self.options.recfm != "ims":
            return self.options.layouts
        records = [item for item in self.root.children if item.level == 1] or [self.root]
        return {item.name: item.name for item in records}

    def _fixed_field(self, name: str | None, option: str) -> Item | None:
        if not name:
            return None
        # Where every layout repeats the field, one that is skipped must not be decoded for its sake.
        kept = (found for found in self.root.matches(name) if set(found.ancestry()) & set(self.choices))
        item = next(kept, self.root.find(name, option))
        if not item.picture or any(above.occurs for above in item.ancestry()):
            raise UsageError(f"`{option}`: {item.name} must be a field with a PIC, outside any OCCURS.")
        if self.short and any(t.counter and t.offset + t.span <= item.offset for t in self._beside(item)):
            raise UsageError(f"`{option}`: {item.name} must come before any table with DEPENDING ON.")
        return item

    def _beside(self, item: Item) -> list[Item]:
        """The items before and after it in the same records."""
        line = list(item.ancestry())
        own = {above.redefines or above for above in line}
        siblings = (child for above in line if above.parent for child in above.parent.children)
        others = (child for child in siblings if (child.redefines or child) not in own)
        return [inner for other in others for inner in other.walk()]

    def _canonical(self, value: str) -> str:
        numeric = self.selector and self.selector.picture and self.selector.picture.numeric
        return str(int(value)) if numeric and re.fullmatch(r"[-+]?[0-9]{1,63}", value) else value.rstrip(" ")

    def _choice(self, name: str) -> int:
        if name == SKIP:
            return -1
        if (item := self.root.find(name, "layouts")) not in self.choices:
            if any(above.occurs for above in item.ancestry()):
                raise UsageError(f"`layouts`: {item.name} cannot be a layout, since it lies in an OCCURS.")
            if any(item in other.ancestry() or other in item.ancestry() for other in self.choices):
                raise UsageError(f"`layouts`: {item.name} and another layout lie one inside the other.")
            self.choices.append(item)
        return self.choices.index(item)

    def ccsid(self, item: Item) -> int:
        """A group's override holds for its fields."""
        assert item.picture
        if given := next((self._ccsids[above] for above in item.ancestry() if above in self._ccsids), None):
            return given
        if item.picture.form != "graphic":
            return 1200 if item.picture.form == "national" else self.options.ccsid
        if not (double := ebcdic.double_byte_half(self.options.ccsid)):
            fix = "Give a mixed `ccsid`, such as 930 or 939, or the field's own under `ccsids`."
            raise UsageError(f"{item.name} has double-byte text, which CCSID {self.options.ccsid} lacks.", fix)
        return double

    def _member(self, item: Item, name: str = "") -> Member:
        choice = self.choices.index(item) if item in self.choices and item is not self.root else None
        doubtful = item.overlaid and item not in self._chosen
        if item.picture:
            return Member(item, name, self._type(item), (), choice, doubtful)
        taken = {child.name for child in item.children}
        members = []
        fillers = (filler for number in count(1) if (filler := f"FILLER_{number}") not in taken)
        for child in item.children:
            if child.overlaid and child not in self._chosen and (child.redefines or child) in self._decided:
                continue
            has_names = any(inner.name and inner.picture for inner in child.walk())
            if has_names or child.varies:
                members.append(self._member(child, (child.name or next(fillers)) if has_names else ""))
        return Member(item, name, None, tuple(members), choice, doubtful)

    def _type(self, item: Item) -> Type:
        picture = item.picture
        assert picture
        if not picture.numeric:
            return Type(Kind.BINARY) if self.ccsid(item) == ebcdic.BINARY else TEXT
        if picture.form == "float":
            return Type(Kind.FLOAT, 64 if self.options.floats == "hex" else 8 * picture.size)
        digits = picture.digits
        scale = picture.scale
        if picture.form == "binary":
            bits = 8 * picture.size * (1 if picture.signed else 2)
            if not scale and bits <= 64:
                return Type(Kind.INT, bits)
            digits = binary_digits(picture.size, picture.signed)
        elif not scale and digits <= 18:
            return Type(Kind.INT, 32 if digits <= 9 else 64)
        return Type(Kind.DECIMAL, max(digits - min(scale, 0), scale), max(scale, 0))
