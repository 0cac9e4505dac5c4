"""The SQL_REDO parser: known forms, random statements read back, and damaged ones."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tailrace.sources.oracle.redo import RedoError, parse
from tests.sources.vendors.simulated_oracle import statement

SYNTAX = [
    "'",
    "''",
    '"',
    ",",
    " and ",
    " where ",
    "||",
    " || ",
    ");",
    ";",
    "NULL",
    " IS NULL",
    "\\",
    "\\00",
    "\n",
    "(",
    " = ",
]
NAMES = st.text(st.characters(exclude_characters='"\0', exclude_categories=["Cs"]), min_size=1, max_size=8)
TEXTS = st.lists(st.sampled_from(SYNTAX) | st.text(max_size=4), min_size=1, max_size=5).map("".join)
VALUES = {"VARCHAR2": TEXTS, "NVARCHAR2": TEXTS, "RAW": st.binary(max_size=5), "DATE": st.datetimes().map(str)}


@st.composite
def statements(draw):
    """A statement, with what it must be read as."""
    columns = draw(st.dictionaries(NAMES, st.sampled_from(list(VALUES)), min_size=1, max_size=4))
    row = st.tuples(*(st.none() | VALUES[type_] for type_ in columns.values()))
    old, new = draw(st.tuples(st.none(), row) | st.tuples(row, row) | st.tuples(row, st.none()))
    return statement("T", columns, old, new), *(
        image and dict(zip(columns, image, strict=True)) for image in (old, new)
    )


def reads_back(case):
    sql, old, new = case
    where, assigned = parse(sql)
    assert where == (old or {})
    assert where | assigned == (new or old)


def survives(case, at, cut, noise):
    sql = case[0]
    at %= len(sql)
    with suppress(RedoError):
        parse(sql[:at] + noise + sql[at + cut :])


DAMAGE = (statements(), st.integers(0, 999), st.integers(0, 999) | st.integers(0, 2), st.sampled_from(["", *SYNTAX]))


@pytest.mark.parametrize("examples", [150, pytest.param(15_000, marks=pytest.mark.soak)])
def test_fuzzed(examples):
    seeded = settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    seeded(given(statements())(reads_back))()
    seeded(given(*DAMAGE)(survives))()


@pytest.mark.parametrize(
    ("sql", "where", "assigned"),
    [
        (
            """update "S"."T" a set a."B" = 'x' where a."A" = 7 and a."B" = NULL and ROWID = 'AAA';""",
            {"A": "7", "B": None},
            {"B": "x"},
        ),
        ("""update "S"."T" set "B" = -.5E+003, "C" = Unsupported Type;""", {}, {"B": "-.5E+003"}),
        ("""delete from "S"."T";""", {}, {}),
        ("""delete from "S"."T" where "A" = TO_TIMESTAMP('2024-03-09 08:15:00.')""", {"A": "2024-03-09 08:15:00."}, {}),
        ("""insert into "S"."T"("A","B") values (/* JSON */ '{}',EMPTY_BLOB());""", {}, {"A": "{}", "B": b""}),
        (r"""update "S"."T" set "A" = UNISTR('a||\D83D') || UNISTR('\DE00\\');""", {}, {"A": "a||😀\\"}),
        (
            """DECLARE \n loc_c CLOB;\nBEGIN\n select "D" into loc_c from "S"."T" where "A" = '1' for update;""",
            {"A": "1"},
            {"D": None},
        ),
    ],
)
def test_forms(sql, where, assigned):
    assert parse(sql) == (where, assigned)


@pytest.mark.parametrize(
    "sql",
    [
        "",
        """insert into "S"."T"("A","B") values ('1');""",
        """insert into "S"."T"("A") values ('1','2');""",
        """insert into "S"."T"("A") values ('1'); delete from "S"."T";""",
        """update "S"."T" set "A" = 'it's' where "B" = '1';""",
        """update "S"."T" set "A" = SYSDATE;""",
        """update "S"."T" set "A" = XMLTYPE('<a/>');""",
        """update "S"."T" set "A" = HEXTORAW('abc');""",
        r"""update "S"."T" set "A" = UNISTR('\D83D');""",
        """delete from "S"."T" where "A" = '1' or "A" = '2';""",
        """delete from "S"."T" where "A" = '""" + "''" * 100_000,
    ],
    ids=lambda sql: sql[:60],
)
def test_what_is_not_understood_is_refused(sql):
    with pytest.raises(RedoError):
        parse(sql)
