"""Decodes a mainframe file by its copybook into Arrow: groups as structs, tables as lists, values as canonical text."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from tailrace.formats.mainframe import ebcdic, numbers
from tailrace.formats.mainframe.blocks import Block, Decoded, nulled, shown
from tailrace.formats.mainframe.copybook.picture import Picture
from tailrace.formats.mainframe.copybook.tree import Item
from tailrace.formats.mainframe.framing import Readable, Records, read_records
from tailrace.formats.mainframe.layout import SKIP, Layout, Member
from tailrace.formats.mainframe.options import RecordOptions
from tailrace.model.batch import Indices, Mask, as_mask
from tailrace.model.errors import BadRow

log = logging.getLogger(__name__)

_NUMBER_FIX = "Check the copybook and `recfm`. If the data is really so, set `bad_numbers`: trim, null or zero."


@dataclass(frozen=True)
class _Scope:
    """Where one item lies, in each record or each occurrence that has it."""

    records: Records
    choice: Indices
    """The place of each record's layout in `Layout.choices`."""
    counts: dict[Item, Indices]
    """The values of the fields that tables depend on; -1 where there is none."""
    doubtful: bool = False
    """These bytes may be meant for another REDEFINES."""

    def take(self, which: Indices | Mask) -> "_Scope":
        counts = {item: values[which] for item, values in self.counts.items()}
        return _Scope(self.records.take(which), self.choice[which], counts, self.doubtful)

    def at(self, starts: Indices) -> "_Scope":
        return replace(self, records=replace(self.records, starts=starts))


@dataclass(frozen=True)
class Piece:
    records: pa.StructArray
    choice: Indices


class RecordReader:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._options = layout.options
        self._ebcdic = ebcdic.is_ebcdic(self._options.ccsid)
        self._blank = 0x40 if self._ebcdic else 0x20
        self._replaced = Counter[tuple[str, str]]()

    def read(self, file: Readable) -> Iterator[Piece]:
        layout = self._layout
        tally = _Tally(self._options)
        for records in read_records(file, self._options, layout.root.size):
            scope = _Scope(records, self._choose(records), {})
            if layout.count_field:
                tally.add(scope.choice, *self._stated_counts(scope, layout.count_field))
            if (scope.choice < 0).any():
                scope = scope.take(scope.choice >= 0)
            if len(scope.records):
                values, ends = self._one(layout.record, scope)
                self._require_nothing_more(scope.records, ends)
                yield Piece(values, scope.choice)
        if layout.count_field:
            tally.check(layout.count_field.name)
        for (name, outcome), count in self._replaced.items():
            log.warning("%s: %s values that are not valid became %s.", name, f"{count:,}", outcome)

    def empty(self) -> pa.StructArray:
        """No records, for the sake of their type."""
        none = np.zeros(0, np.int64)
        return self._one(self._layout.record, _Scope(Records(np.zeros(0, np.uint8), none, none, none), none, {}))[0]

    def _choose(self, records: Records) -> Indices:
        """-1 for a record to skip."""
        layout = self._layout
        if records.segments is not None:
            values = ebcdic.decode_text(records.segments, self._options.ccsid, padding=" \0").values
        elif layout.selector:
            at = replace(records, starts=records.starts + layout.selector.offset)
            values = nulled(*self._decode(layout.selector, self._block(at, layout.selector.size), None))
            values = nulled(values, at.starts + layout.selector.size > at.ends)
        else:
            return np.zeros(len(records), np.int64)
        known = [value for value in layout.by_value if value != "*"]
        found = pc.index_in(values, pa.array(known, pa.string())).fill_null(len(known)).to_numpy()
        if "*" not in layout.by_value and (unknown := np.flatnonzero(found == len(known))).size:
            value = values[int(unknown[0])].as_py()
            row = unknown[0]
            message = f"Record {records.numbers[row]:,}: `layouts` has nothing for {value!r}."
            raise BadRow(message, f"Name its group there, or `{SKIP}`.")
        choices: Indices = np.array([layout.by_value.get(value, -1) for value in (*known, "*")])[found]
        return choices

    def _stated_counts(self, scope: _Scope, item: Item) -> tuple[int, list[str | None]]:
        choice = next(self._layout.choices.index(group) for group in item.ancestry() if group in self._layout.choices)
        some = scope.take(scope.choice == choice)
        return choice, self._field(item, some.at(some.records.starts + item.offset)).to_pylist()

    def _require_nothing_more(self, records: Records, ends: Indices) -> None:
        """Only padding may follow what the copybook describes, unless `lrecl` says that there is more."""
        longer = np.flatnonzero(records.ends > ends)
        if len(longer) and self._options.recfm != "f":
            content = np.concatenate([[0], np.cumsum((records.data != self._blank) & (records.data != 0))])
            for row in longer[content[records.ends[longer]] > content[ends[longer]]][:1]:
                has = records.ends[row] - records.starts[row]
                described = ends[row] - records.starts[row]
                raise BadRow(
                    f"Record {records.numbers[row]:,} has {has:,} bytes, and the copybook describes {described:,}.",
                    "Check `recfm` (vb if it has block descriptors) and `odo`, or end the copybook with a FILLER.",
                )

    def _member(self, member: Member, scope: _Scope) -> tuple[pa.Array, Indices]:
        """Its values, and where it ends."""
        if member.doubtful:
            scope = replace(scope, doubtful=True)
        if member.choice is None:
            return self._table(member, scope) if member.item.occurs else self._one(member, scope)
        chosen = scope.choice == member.choice
        values, some_ends = self._member(replace(member, choice=None), scope.take(chosen))
        ends = scope.records.starts.copy()
        ends[chosen] = some_ends
        return values.take(pa.array(np.cumsum(chosen) - 1, mask=~chosen)), ends

    def _one(self, member: Member, scope: _Scope) -> tuple[pa.Array, Indices]:
        item = member.item
        starts = scope.records.starts
        if item.picture:
            return self._field(item, scope), starts + item.size
        sliding = item.varies and self._layout.short
        members = {inner.item: inner for inner in member.members}
        values = []
        # `here` is where the present set of REDEFINES starts, `end` where it ends, and `passed` its end when full.
        here = starts
        end = starts
        passed = item.offset
        for child in item.children:
            if not child.redefines:
                here = end + (child.offset - passed)
            if child in members:
                value, child_end = self._member(members[child], scope.at(here))
                if members[child].name:
                    values.append(value)
            else:
                child_end = here + child.span
            if not (sliding and child.varies):
                child_end = here + child.span
            end = np.maximum(end, child_end) if child.redefines else child_end
            passed = max(passed, child.offset + child.span)
        names = [inner.name for inner in member.members if inner.name]
        struct = pa.StructArray.from_arrays(values, names) if names else pa.nulls(len(starts), pa.struct([]))
        return struct, end + (item.offset + item.size - passed)

    def _table(self, member: Member, scope: _Scope) -> tuple[pa.Array, Indices]:
        item = member.item
        records = scope.records
        counts = np.full(len(records), item.occurs)
        if item.counter:
            counts = scope.counts.get(item.counter, np.full(len(records), -1))
            wrong = (counts < 0) | (counts > item.occurs)
            if wrong.any() and not scope.doubtful:
                row = int(np.argmax(wrong))
                found = f"is {counts[row]:,}" if counts[row] >= 0 else "has no valid count"
                message = (
                    f"Record {records.numbers[row]:,}: {item.counter.name} {found}, and {item.name or 'its table'}"
                )
                raise BadRow(f"{message} occurs at most {item.occurs:,} times.", "Check the copybook and `recfm`.")
            counts = np.where(wrong, 0, counts)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        if self._layout.short and any(child.varies for child in item.children):
            values, ends = self._uneven(member, scope, counts, offsets)
        else:
            owners = np.repeat(np.arange(len(records)), counts)
            each = scope.take(owners)
            values, _ = self._one(
                member, each.at(each.records.starts + (np.arange(len(owners)) - offsets[owners]) * item.size)
            )
            ends = records.starts + counts * item.size
        if item.counter and not scope.doubtful:
            for row in np.flatnonzero((ends > records.ends) & (counts > 0))[:1]:
                message = (
                    f"Record {records.numbers[row]:,} is too short for {counts[row]:,} occurrences of {item.name}."
                )
                raise BadRow(message, "Check the copybook, `recfm` and `odo`.")
        return pa.ListArray.from_arrays(offsets.astype(np.int32), values), ends

    def _uneven(self, member: Member, scope: _Scope, counts: Indices, offsets: Indices) -> tuple[pa.Array, Indices]:
        """Occurrences that differ in length, so that each starts where the last turned out to end."""
        ends = scope.records.starts.copy()
        parts = []
        places = []
        for nth in range(max(int(counts.max(initial=0)), 1)):
            rows = np.flatnonzero(counts > nth)
            values, ends[rows] = self._one(member, scope.take(rows).at(ends[rows]))
            parts.append(values)
            places.append(offsets[rows] + nth)
        return pa.concat_arrays(parts).take(np.argsort(np.concatenate(places))), ends

    def _block(self, records: Records, width: int) -> Block:
        block: Block = sliding_window_view(records.data, width)[np.minimum(records.starts, len(records.data) - width)]
        return block

    def _field(self, item: Item, scope: _Scope) -> pa.Array:
        """A field past the end of a short record is NULL, and text that the record cuts is what there is of it."""
        records = scope.records
        picture = item.picture
        assert picture
        if not len(records):
            return pa.array([], pa.string())
        block = self._block(records, item.size)
        room = records.ends - records.starts
        lengths = np.clip(room, 0, item.size) if room.min() < item.size else None
        values, invalid = self._decode(item, block, lengths)
        if picture.blank_is_zero and invalid.any():
            blank = invalid & (block == self._blank).all(axis=1)
            values = numbers.replaced(values, blank, "zero", picture.scale)
            invalid = invalid & ~blank
        if self._options.bad_numbers == "trim" and picture.numeric and invalid.any():
            values, invalid = self._trimmed(picture, block, Decoded(values, invalid))
        if lengths is not None:
            invalid = (invalid | ((lengths < item.size) & picture.numeric)) & (lengths > 0)
        if invalid.any():
            policy = self._policy(picture, scope)
            row = int(np.argmax(invalid))
            what = f"{picture.form} number" if picture.numeric else f"text in CCSID {self._layout.ccsid(item)}"
            found = shown(block[row, : room[row]])
            message = f"Record {records.numbers[row]:,}, field {item.name}: {found} is no valid {what}."
            if policy == "fail":
                raise BadRow(message, _NUMBER_FIX if picture.numeric else "Set `ccsid`, or `ccsids` for this field.")
            if (item.name, policy) not in self._replaced:
                log.warning("%s%s", message, " Its bytes may belong to another REDEFINES." if scope.doubtful else "")
            self._replaced[item.name, policy] += int(invalid.sum())
            values = numbers.replaced(values, invalid, policy, picture.scale)
        if lengths is not None:
            values = nulled(values, lengths == 0)
        if item in self._layout.counters:
            sane = as_mask(pc.less(pc.binary_length(values), 19))
            scope.counts[item] = nulled(values, ~sane).cast(pa.int64()).fill_null(-1).to_numpy()
        return values

    def _policy(self, picture: Picture, scope: _Scope) -> numbers.Policy:
        """Says what becomes of a value that is still not valid after any trimming."""
        if scope.doubtful:
            return "null"
        if not picture.numeric or self._options.bad_numbers == "trim":
            return "fail"
        return self._options.bad_numbers

    def _trimmed(self, picture: Picture, block: Block, strict: Decoded) -> Decoded:
        """Blanks and low-values around the digits are dropped, and a field of nothing else is NULL."""
        values, invalid = strict
        if picture.form == "zoned":
            loose = numbers.edited(block, picture.digits, picture.scale, False, picture.signed, self._ebcdic)
            values = pc.if_else(invalid, loose.values, values)
            invalid = invalid & loose.invalid
        blank = invalid & ((block == self._blank) | (block == 0)).all(axis=1)
        return Decoded(nulled(values, blank), invalid & ~blank)

    def _decode(self, item: Item, block: Block, lengths: Indices | None) -> Decoded:
        match picture := item.picture:
            case Picture("packed"):
                return numbers.packed(block, picture.digits, picture.scale, picture.signed)
            case Picture("zoned"):
                signed = picture.signed or picture.separate
                return numbers.zoned(block, picture.scale, signed, picture.leading, picture.separate, self._ebcdic)
            case Picture("binary"):
                return numbers.binary(block, picture.scale, picture.signed)
            case Picture("float"):
                return numbers.floating(block, self._options.floats == "hex")
            case Picture("edited"):
                return numbers.edited(block, picture.digits, picture.scale, picture.point, picture.signed, self._ebcdic)
        padding = " \0\u3000" if picture and picture.form == "graphic" else " \0"
        return ebcdic.decode_text(block, self._layout.ccsid(item), lengths, padding)


class _Tally:
    """Compares the number of records with what the header or trailer says."""

    def __init__(self, options: RecordOptions) -> None:
        self._all = options.header_records + options.trailer_records
        self._data = 0
        self._count_all = options.count_all
        self._stated: str | None = None

    def add(self, choices: Indices, own: int, stated: list[str | None]) -> None:
        self._all += len(choices)
        self._data += int(((choices >= 0) & (choices != own)).sum())
        if stated:
            self._stated = stated[-1]

    def check(self, name: str) -> None:
        if self._stated is None:
            raise BadRow(f"No record has {name}, the count of records.", "The file is cut short.")
        found = self._all if self._count_all else self._data
        other = self._data if self._count_all else self._all
        stated = self._stated.strip().lstrip("0") or "0"
        if stated != str(found):
            fix = "The file is incomplete, or `layouts` must skip a header or trailer."
            if stated == str(other):
                fix += " Or `count_all` is wrong: it says whether headers and trailers count."
            raise BadRow(f"{name} says that there are {stated} records, and there are {found}.", fix)
