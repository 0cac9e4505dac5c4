"""A plain row-by-row model of what a target should hold after random changes."""

import random
from collections import Counter

from tailrace.conformance.target_suite.driver import Row
from tailrace.conformance.target_suite.rig import COLUMNS, TEXTS, Change, spelled
from tailrace.model.batch import Op
from tailrace.model.destination import Mode

_NAMES = [column.name for column in COLUMNS]


def _image(row: Row) -> dict[str, str | None]:
    return dict(zip(_NAMES, row, strict=True))


def _before_image(row: Row, whole: bool) -> dict[str, str | None]:
    return _image(row) if whole else {"id": row[0]}


class Model:
    """Makes random changes to a small table, one at a time, and notes what each mode keeps of them."""

    def __init__(self, seed: int, keyed: bool, missing: bool, empty_text: bool = True) -> None:
        self._texts = [text for text in TEXTS if empty_text or text != ""]
        self.chance = random.Random(seed)
        self._keyed = keyed
        self._missing = missing and keyed
        self._second = 0
        self.live: list[Row] = []
        self._since: list[int] = []
        self._closed: list[Row] = []
        self._deleted: list[Row] = []
        self.log: list[Row] = []

    def expected(self, mode: Mode) -> Counter[Row]:
        """Each row has the table's columns, then `_deleted`, or `_valid_from` and `_valid_to`."""
        if mode is Mode.SOFT_DELETE:
            return Counter([(*row, "f") for row in self.live] + [(*row, "t") for row in self._deleted])
        if mode is Mode.HISTORY:
            current = zip(self.live, self._since, strict=True)
            return Counter([(*row, spelled(since), None) for row, since in current] + self._closed)
        return Counter(self.live)

    def step(self) -> Change:
        chance = self.chance
        if chance.random() < 0.6:
            self._second += 1
        taken = {row[0] for row in self.live} if self._keyed else set()
        free = [str(id_) for id_ in range(8) if str(id_) not in taken]
        # Without a key there are few values, so that equal rows are common.
        body = chance.choice(self._texts if self._keyed else self._texts[:2])
        n = chance.choice([None, "1"])
        roll = chance.random()
        if roll < 0.02:
            return self._truncate()
        if free and (roll < 0.4 or not self.live):
            return self._insert((chance.choice(free if self._keyed else free[:2]), body, n))
        old = chance.choice(self.live)
        whole = not self._keyed or chance.random() < 0.3
        if roll < 0.6:
            return self._delete(old, whole)
        skips_body = self._missing and not whole and chance.random() < 0.6
        id_ = chance.choice(free) if free and self._keyed and chance.random() < 0.4 else old[0]
        if not self._keyed:
            # The update must change something.
            n = "1" if old[2] is None else None
        return self._update(old, (id_, old[1] if skips_body else body, n), whole, skips_body)

    def _truncate(self) -> Change:
        for row in list(self.live):
            self._remove(row)
        self.log.append((None, None, None, "truncate"))
        return Change(Op.TRUNCATE, second=self._second)

    def _insert(self, new: Row) -> Change:
        self._add(new)
        self.log.append((*new, "insert"))
        return Change(Op.INSERT, None, _image(new), self._second)

    def _delete(self, old: Row, whole: bool) -> Change:
        self._remove(old)
        before = _before_image(old, whole)
        self.log.append((*map(before.get, _NAMES), "delete"))
        return Change(Op.DELETE, before, None, self._second)

    def _update(self, old: Row, new: Row, whole: bool, skips_body: bool) -> Change:
        self._remove(old)
        self._add(new)
        before = _before_image(old, whole)
        if whole or new[0] != old[0]:
            self.log.append((*map(before.get, _NAMES), "update_before"))
        self.log.append((*new, "update"))
        after = _image(new)
        if skips_body:
            del after["body"]
        return Change(Op.UPDATE, before, after, self._second)

    def _add(self, row: Row) -> None:
        self._deleted = [other for other in self._deleted if not self._keyed or other[0] != row[0]]
        self.live.append(row)
        self._since.append(self._second)

    def _remove(self, row: Row) -> None:
        """Removes the oldest of its copies."""
        place = self.live.index(row)
        self._closed.append((*self.live.pop(place), spelled(self._since.pop(place)), spelled(self._second)))
        self._deleted.append(row)
