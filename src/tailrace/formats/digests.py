"""The digests of `model.digests`, worked out here from rows or by a server in SQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.formats import typed
from tailrace.model.batch import Rows
from tailrace.model.digests import ESCAPE, HASH_RANGE, NULL, SEPARATOR, Buckets, Digest, Hasher
from tailrace.model.schema import ORDERED_KINDS, Kind, Type

PLAIN_KINDS = ORDERED_KINDS | {Kind.FLOAT, Kind.TIME, Kind.UUID}
"""No text of these kinds has anything to escape."""
SUMS = ("bucket", "counted", "hashed", "total")
"""The outputs of a query for digests, which calls them v0, v1 and so on."""


def row_hashes(rows: Rows, names: Sequence[str]) -> pa.Array:
    """The first 16 bytes of each row's SHA-256. The hash in a digest is the first 8."""
    cells = [_escaped_texts(rows.column(name)).cast(pa.large_string()) for name in names]
    texts = pc.binary_join_element_wise(*cells, pa.scalar(SEPARATOR, pa.large_string()))
    found = typed.evaluate("SELECT unhex(sha256(c0)[:32]) FROM rows", rows=typed.numbered([texts]))
    return found[0].combine_chunks().cast(pa.binary(16))


def _escaped_texts(texts: pa.Array) -> pa.Array:
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    for special in (ESCAPE, SEPARATOR):
        if (data == ord(special)).any():
            texts = pc.replace_substring(texts, special, ESCAPE + special)
    return texts.fill_null(NULL)


def hash_halves(hashes: pa.Array) -> NDArray[np.uint64]:
    halves = np.frombuffer(hashes.buffers()[1], ">u8", 2 * len(hashes), 16 * hashes.offset)
    return halves.astype(np.uint64).reshape(-1, 2)


def digest_of(rows: Rows, names: Sequence[str]) -> Digest:
    if not len(rows):
        return Digest()
    return Digest(len(rows), int(hash_halves(row_hashes(rows, names))[:, 0].sum()))


def escaped(text: str) -> str:
    """SQL for a text with its separators escaped."""
    doubled = f"replace({text}, '{ESCAPE}', '{ESCAPE}{ESCAPE}')"
    return f"replace({doubled}, '{SEPARATOR}', '{ESCAPE}{SEPARATOR}')"


@dataclass(frozen=True)
class OwnHash:
    """Both are SQL for an integer."""

    of_row: str
    name: str
    """This differs between two servers that would hash the same rows differently."""


class HashGrammar(ABC):
    """How one engine hashes a row. Where it cannot be exact, the hash must be NULL."""

    fence = ""
    """Ends a subquery so that the planner works out its values only once."""

    @abstractmethod
    def cell(self, value: str, type_: Type) -> str:
        """The cell's part of its row's text. A spelling that is not canonical must still tell all values apart."""

    @abstractmethod
    def hash(self, cells: Sequence[str]) -> str:
        """The hash as an integer, signed or not."""

    def own_hash(self, columns: Sequence[tuple[str, Type]]) -> OwnHash | None:
        """A quicker hash that only this engine has. It must tell apart all values whose canonical texts differ."""
        return None


class SqlHasher(Hasher):
    def __init__(
        self,
        grammar: HashGrammar,
        columns: Mapping[str, tuple[str, Type]],
        rest: str,
        query: Callable[[str], Iterable[Rows]],
        read: Callable[[str], Iterator[Rows]],
        integers: Mapping[str, str] | None = None,
    ) -> None:
        """`columns` has each one's SQL and type, and `rest` goes from FROM to the end of a WHERE clause.

        `query` runs a query that gives `SUMS`. `read` gives those of the rows that also meet a condition.
        `integers` has the SQL of the integer columns, where that in `columns` makes texts of them.
        """
        if integers is None:
            integers = {name: value for name, (value, type_) in columns.items() if type_.kind is Kind.INT}
        self._integers = integers
        self.integers = set(self._integers)
        self._sha256 = grammar.hash([grammar.cell(value, type_) for value, type_ in columns.values()])
        self._own = grammar.own_hash(list(columns.values()))
        self._fence = grammar.fence
        self._rest = rest
        self._query = query
        self._read = read

    def own_hash(self) -> str | None:
        if self._own is None:
            return None
        (rows,) = filter(len, self._query(f"SELECT {self._own.name} AS v0, 0 AS v1, 0 AS v2, 0 AS v3"))
        return str(rows.column(SUMS[0])[0].as_py())

    def _hash(self, buckets: Buckets) -> str:
        return self._own.of_row if self._own and buckets.by_own_hash else self._sha256

    def digests(self, within: Buckets, count: int) -> dict[int, Digest | None]:
        if within.column:
            value = self._integers[within.column]
            selected = f"{self._hash(within)} AS h, {_remainder(value, count)} AS b"
            inner = f"SELECT {selected} {self._rest} AND {_among(value, within)}"
            bucket = "b"
            condition = "1 = 1"
        else:
            inner = f"SELECT {self._hash(within)} AS h {self._rest}"
            bucket = _remainder(_low_bits("h"), count)
            condition = _among(_low_bits("h"), within)
        query = f"""SELECT {bucket} AS v0, count(*) AS v1, count(h) AS v2, sum(h) AS v3
                    FROM ({inner} {self._fence}) hashes WHERE {condition} GROUP BY 1"""
        found: dict[int, Digest | None] = {}
        for rows in self._query(query):
            columns = [rows.column(name).to_pylist() for name in SUMS]
            for number, counted, hashed, total in zip(*columns, strict=True):
                found[int(number)] = Digest(int(counted), int(total) % HASH_RANGE) if hashed == counted else None
        return found

    def rows(self, within: Buckets) -> Iterator[Rows]:
        value = self._integers[within.column] if within.column else _low_bits(self._hash(within))
        return self._read(_among(value, within))


def _low_bits(hash_: str) -> str:
    """These are the same whether an engine's integers are signed or not."""
    return f"({hash_} & {(1 << 60) - 1})"


def _remainder(value: str, count: int) -> str:
    return f"coalesce(abs(mod({value}, {count})), 0)"


def _among(value: str, buckets: Buckets) -> str:
    if buckets.chosen is None:
        return "1 = 1"
    return f"{_remainder(value, buckets.count)} IN ({', '.join(map(str, buckets.chosen))})"
