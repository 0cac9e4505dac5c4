import json
import random
import re
from contextlib import suppress
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from tailrace.formats.mainframe.copybook.tree import parse_copybook, read_copybook
from tailrace.model.errors import BadRow, TableError, TailraceError, UsageError
from tests.harness.command import Command

ORDER = """
       01  ORDER-RECORD.
      * A comment.
           05  KIND        PIC X.
               88  IS-OPEN VALUE 'A' THRU 'C', '. '.
           05  N           PIC 9 VALUE 1.
           05  LINE-ITEM   OCCURS 0 TO 3 TIMES DEPENDING ON N
                           ASCENDING KEY IS M INDEXED BY IX.
               10  M       PIC 9.
               10  TAG     PIC X OCCURS 1 TO 2 DEPENDING ON M.
           05  FILLER      PIC X.
           05  TOTAL       PIC S9(3)V99 USAGE IS COMPUTATIONAL-3.
           05  RAW         REDEFINES TOTAL PIC XXX.
"""
SHORT = "A22xy1z ".encode("cp037") + bytes.fromhex("12345D")
FULL = "A22xy1z?9?? ".encode("cp037") + bytes.fromhex("12345D")
DECODED = {
    "KIND": "A",
    "N": 2,
    "LINE_ITEM": [{"M": 2, "TAG": ["x", "y"]}, {"M": 1, "TAG": ["z"]}],
    "TOTAL": Decimal("-123.45"),
    "RAW": "\x12\x94)",
}


def framed(data, part=0):
    return (len(data) + 4).to_bytes(2) + bytes([part, 0]) + data


SPANNED = framed(framed(SHORT) + framed(SHORT[:2], 1)) + framed(framed(SHORT[2:5], 3)) + framed(framed(SHORT[5:], 2))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (FULL * 2, {"odo": "full"}),
        (
            b"hh" + FULL * 5 + b"t",
            {"odo": "full", "header_bytes": 2, "trailer_bytes": 1, "header_records": 1, "trailer_records": 2},
        ),
        (SHORT.ljust(20) * 2, {"odo": "short", "lrecl": 20}),
        (framed(SHORT) * 2, {"recfm": "v"}),
        (
            framed(b"h") + framed(FULL) * 2 + framed(b"t"),
            {"recfm": "V", "odo": "full", "header_records": 1, "trailer_records": 1},
        ),
        (SPANNED, {"recfm": "vb"}),
        (framed(SHORT) * 2, {"recfm": "vb"}),
        ((0x80000000 + 34).to_bytes(4) + framed(SHORT) * 2, {"recfm": "vb"}),
    ],
)
@pytest.mark.parametrize("piece", [1, 1 << 20])
def test_record_formats(decode, monkeypatch, data, options, piece):
    monkeypatch.setattr("tailrace.formats.mainframe.framing.PIECE_BYTES", piece)
    assert decode(ORDER, data, **options) == [DECODED] * 2


@pytest.mark.parametrize(
    ("data", "recfm", "said"),
    [
        (FULL + FULL[:4], "f", "ends 4 bytes into record 2"),
        (framed(SHORT)[:-1], "v", "ends 10 bytes into the record"),
        (SHORT, "v", "is no RDW"),
        (SPANNED[:19], "vb", "inside a block"),
        (SPANNED[:-14], "vb", "inside a spanned record"),
        (framed(SHORT + b"\xc1"), "v", "has 12 bytes, and the copybook describes 11"),
        (framed("A4".encode("cp037")), "v", "N is 4, and LINE_ITEM occurs at most 3"),
        (framed("A12x".encode("cp037")), "v", "too short for 2 occurrences"),
        (framed("A ".encode("cp037")), "v", "Record 1, field N: 40 is no valid zoned"),
    ],
)
def test_bad_records(decode, data, recfm, said):
    with pytest.raises(TableError, match=said):
        decode(ORDER, data, recfm=recfm, odo="full" if recfm == "f" else "short")


def test_several_records_with_a_counting_trailer(decode):
    copybook = "01 D.\n 05 T PIC X.\n 05 V PIC 9 OCCURS 2.\n01 E.\n 05 T PIC X.\n 05 TOTAL PIC 99.\n"
    options = {"layout_field": "T", "layouts": {"H": "skip", "D": "D", "E": "E"}, "count_field": "TOTAL"}
    assert decode(copybook, "H  D12E01".encode("cp037"), **options) == [
        {"D": {"T": "D", "V": [1, 2]}, "E": None},
        {"D": None, "E": {"T": "E", "TOTAL": 1}},
    ]
    for text, said in (
        ("D12E05", "are 5 records, and there are 1"),
        ("D12", "No record has"),
        ("E02D12", "are 2 records, and there are 1"),
        ("X12", "nothing for 'X'"),
    ):
        with pytest.raises(BadRow, match=said):
            decode(copybook, text.encode("cp037"), **options)


def test_a_count_of_all_records_and_a_skipped_layout_with_the_same_field(decode):
    copybook = "01 H. 05 T PIC X. 05 DAY PIC 99. 01 D. 05 T PIC X. 05 V PIC XX. 01 E. 05 T PIC X. 05 N PIC XX."
    options = {"layout_field": "T", "layouts": {"H": "skip", "D": "D", "E": "E"}, "count_field": "N", "count_all": True}
    assert decode(copybook, "H31DabE03".encode("cp037"), **options) == [
        {"D": {"T": "D", "V": "ab"}, "E": None},
        {"D": None, "E": {"T": "E", "N": "03"}},
    ]
    with pytest.raises(BadRow, match="are 1 records, and there are 3"):
        decode(copybook, "H31DabE01".encode("cp037"), **options)


def test_made_up_names_never_hide_a_field(decode):
    copybook = "01 R. 05 A PIC X. 05 A PIC X. 05 A-2 PIC X. 05 FILLER. 10 B PIC X. 05 FILLER-1 PIC X."
    assert decode(copybook, "vwxyz".encode("cp037")) == [
        {"A": "v", "A_3": "w", "A_2": "x", "FILLER_2": {"B": "y"}, "FILLER_1": "z"}
    ]


def test_a_point_that_parts_thousands_stays_text(decode):
    assert decode("05 A PIC ZZZ.ZZ9.", "123.456".encode("cp037")) == [{"A": "123.456"}]


def test_fields_after_a_table_of_a_fixed_record_are_not_guessed_at(decode):
    with pytest.raises(UsageError, match="Fields follow LINE_ITEM"):
        decode(ORDER, FULL)


def test_text_by_field(decode):
    copybook = "05 A PIC X(4). 05 B PIC X(2). 05 C PIC N(2). 05 D PIC G(2) DISPLAY-1. 05 E PIC 99/99."
    data = bytes.fromhex("C16A9640 00FF 00F10020 45414040 F1F261F3F1")
    found = decode(copybook, data, ccsid=939, ccsids={"a": 284, "B": 65535})
    assert found == [{"A": "Año", "B": "\\x00ff", "C": "ñ", "D": "一", "E": "12/31"}]


def test_slack_bytes_and_inherited_usage():
    root = parse_copybook(
        "01 R. 05 A PIC X. 05 T OCCURS 2. 10 B PIC X. 10 C PIC S9(9) COMP SYNC. 05 G COMP-3. 10 D PIC 9(5)."
    )
    assert [(item.name, item.offset, item.size) for item in root.walk()][2:] == [
        ("T", 1, 8),
        ("B", 1, 1),
        ("C", 4, 4),
        ("G", 17, 3),
        ("D", 17, 3),
    ]


def test_copybooks_as_people_save_them(decode):
    lines = ORDER.strip("\n").splitlines()
    numbered = "\r\n".join(f"{at:06}{line[6:]:66}ORDER{at:03}" for at, line in enumerate(lines)) + "\r\n\x1a"
    continued = ORDER.replace("PIC S9(3)V99", "PIC S9(3)\n      -    V99")
    for text in (numbered, continued, ORDER.lower(), re.sub(r"(?m)^ +", "", ORDER), re.sub(r"(?m)^ {7,}", "\t", ORDER)):
        assert decode(text, FULL, odo="full") == [DECODED]


@pytest.mark.parametrize(
    "text",
    [
        "    05 A PIC X.\n    05 B PIC S9(3) COMP-3.",
        "\t05  A PIC X.\n\t05  B PIC S9(3) COMP-3.",
        "     1 01 R.\n     2   05 A PIC X.\n     3   05 B PIC S9(3) COMP-3.",
        "       01 R.\n*CHG1    05 A PIC X.\n*        05 OLD PIC X.\n         05 B PIC S9(3) COMP-3.",
        f"       01 R.\n         05 A PIC X.\n{'05 B PIC S9(3) COMP':>72}-3\n         VALUE 0.",
        "       FD F RECORDING MODE IS F.\n       01 R.\n         05 A PIC X.\n         05 B PIC S9(3) COMP-3.",
        ">>SOURCE FORMAT FREE\nWORKING-STORAGE SECTION.\n01 R. *> Note.\n05 A PIC X.\n05 B PIC S9(3) COMP-3.",
        "EXEC SQL DECLARE S.T TABLE\n( A CHAR(1),\n B DEC(3, 0)\n) END-EXEC.\n01 T. 10 A PIC X. 10 B PIC S999 COMP-3.",
        "05 A REDEFINES ELSEWHERE PIC X. 05 B PIC S9(3) COMP-3.",
    ],
)
def test_copybooks_as_programs_hold_them(decode, text):
    assert decode(text, bytes.fromhex("C1123D")) == [{"A": "A", "B": -123}]


def test_only_comments_may_be_in_another_code_page(tmp_path):
    (path := tmp_path / "c.cpy").write_text("      * Año\n       05 A PIC X.", "latin-1")
    assert read_copybook(path).size == 1
    for text, encoding in (("05 AÑO PIC X.", "latin-1"), (ORDER, "utf-16"), (ORDER, "utf-16-le"), (ORDER, "cp037")):
        path.write_text(text, encoding)
        with pytest.raises(UsageError, match="Save the copybook as UTF-8"):
            read_copybook(path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("01 R.\n05 A PIC X\n05 B PIC X.", "line 2: A: unexpected '05'; is a full stop missing"),
        ("01 R.\n05 A PIC X VALUE 'A'\n05 B PIC X.", "full stop missing"),
        ("01 R.\nCOPY OTHER.", "COPY is not followed"),
        ("01 R.\nEXEC SQL INCLUDE OTHER END-EXEC.", "INCLUDE is not followed"),
        ("01 R. 05 A PIC X COMP-3.", "needs a picture of S, 9"),
        ("01 R. 05 A PIC 9 COMP-6.", "does not know this clause"),
        ("01 R. 05 A PIC 9(64).", "at most 63 digits"),
        ("01 R. 05 A PIC X(999999999).", "from 1 to 16,777,216"),
        ("01 R. 05 A PIC X OCCURS 999999999999.", "longer than 16,777,216"),
        ("".join(f"{level} G OCCURS 2. " for level in range(2, 11)) + "20 A PIC X.", "nested 7 deep"),
        ("01 R. " + "05 A PIC X. " * 20_001, "at most 20,000"),
        ("01 R. 05 A PIC X OCCURS 2 DEPENDING ON B. 05 B PIC 9.", "earlier in the record"),
        ("01 R. 05 A PIC X. 05 B PIC X. 05 C REDEFINES A PIC X.", "not just before it"),
        ("", "describes no field"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_copybooks(text, said):
    with pytest.raises(UsageError, match=said):
        parse_copybook(text)


def fuzz(decode, rounds):
    chance, words, decoded = random.Random(3), re.findall(r"\S+|\s+", ORDER), 0
    spare = words + re.findall(
        r"\S+", "01 49 66 77 0 SYNC COMP-1 COMP-2 COMP ZZ9.9- S9(40)PP N(2) G + . ' ( é SEPARATE"
    )
    for _ in range(rounds):
        text, (recfm, data) = (
            list(words),
            chance.choice([("f", FULL * 2), ("v", framed(SHORT)), ("vb", SPANNED), ("ims", SPANNED)]),
        )
        data = bytearray(data)
        for _ in range(chance.randrange(3)):
            text[chance.randrange(len(text))] = chance.choice(["", f" {chance.choice(spare)} "])
        for _ in range(chance.randrange(3)):
            data[chance.randrange(len(data))] = chance.choice([0, 0x40, 0xF0, 0xF1, 0xF3, chance.randrange(256)])
        options = {
            "bad_numbers": chance.choice(["fail", "trim", "null", "zero"]),
            "ccsid": chance.choice([37, 939, 1200, 1208]),
        }
        with suppress(TailraceError):
            decode("".join(text), bytes(data), recfm=recfm, **options)
            decoded += 1
    assert rounds / 50 < decoded < rounds


def test_fuzzing_gives_only_clear_errors(decode):
    fuzz(decode, 600)


@pytest.mark.soak
def test_long_fuzzing(decode):
    fuzz(decode, 20_000)


@pytest.mark.heavy
def test_the_command(tmp_path):
    (tmp_path / "order.cpy").write_text(ORDER, "utf-8-sig")
    (tmp_path / "whole").write_bytes(SPANNED)
    (tmp_path / "cut").write_bytes(SPANNED[:-1])

    def run(*arguments):
        return Command(["decode", "--copybook", "order.cpy", "--recfm", "vb", *arguments], tmp_path).wait()

    assert [json.loads(line, parse_float=Decimal) for line in run("whole").expect(0).stdout.split("\n")[:-1]] == [
        DECODED
    ] * 2
    run("whole", "-o", "out.parquet").expect(0)
    run("cut", "-o", "out.parquet").expect(1, "cut short")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [DECODED] * 2
    run("whole", "--ccsid", "many").expect(2, "--ccsid many")
