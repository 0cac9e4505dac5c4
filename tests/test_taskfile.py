import traceback
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tailrace.model import connector, secrets
from tailrace.model.errors import UsageError
from tailrace.task_connectors import create_source
from tailrace.taskfile import MAX_BYTES, parse_task, read_task

ENDS = "source: sqlite:///shop.db\ntarget: duckdb:///shop.duckdb\n"
SOURCE = "source: sqlite:///shop.db\n"


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_masks", {})


@pytest.fixture(autouse=True)
def any_target_will_do(monkeypatch):
    find, plain = connector.find, connector.Connector("Plain", "", "", "", "")
    monkeypatch.setattr(connector, "find", lambda role, scheme: plain if role == "target" else find(role, scheme))


def parse(text):
    return parse_task(text, Path("shop.yaml"))


def refusal(text):
    with pytest.raises(UsageError) as caught:
        parse(text)
    return str(caught.value)


def test_the_least_that_works():
    task = parse(ENDS)
    assert (task.name, task.tables, task.source.prepare) == ("shop", None, "manual")
    assert {name: target.url for name, target in task.targets.items()} == {"default": "duckdb:///shop.duckdb"}


def test_short_forms_units_and_shared_settings():
    task = parse(f"""{SOURCE}
targets:
  a: &lake {{url: "duckdb:///a", mode: changes, window: 15m, net: true, schema: bronze}}
  b: {{<<: *lake, url: "duckdb:///b", window: 500ms}}
  c: duckdb:///c
tables: [public.order_*, {{name: accounts, as: mine, key: id, exclude: [no, 007, 1.50]}}]
spool: {{max: 2GB}}
""")
    assert [(t.url[-1], t.window, t.net, t.schema_) for t in task.targets.values()] == [
        ("a", 900, True, "bronze"),
        ("b", 0.5, True, "bronze"),
        ("c", None, False, None),
    ]
    assert [(t.name, t.as_, t.key, t.exclude) for t in task.tables] == [
        ("public.order_*", None, [], []),
        ("accounts", "mine", ["id"], ["no", "007", "1.50"]),
    ]
    assert task.spool.max == 2 * 10**9


@pytest.mark.parametrize("merges", ["<<: *keyed, <<: *hidden", "<<: [*hidden, *keyed]"])
def test_no_shared_section_is_dropped(merges):
    task = parse(f"""{ENDS}
tables:
  - &hidden {{name: a, exclude: [ssn], where: x > 1}}
  - &keyed {{name: b, key: id, where: x > 2}}
  - {{name: c, {merges}}}
""")
    entry = task.tables[2]
    assert (entry.name, entry.exclude, entry.key, entry.where) == ("c", ["ssn"], ["id"], "x > 1")
    assert "line 3: tables.0.<<: expected keys" in refusal(f"{ENDS}tables: [{{name: a, <<: b}}]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "café (eu).yaml").write_text(ENDS, encoding, newline="\r\n")
    task = read_task(path)
    assert (task.name, task.source.url, task.folder) == ("café _eu_", "sqlite:///shop.db", tmp_path)


def test_relative_paths_start_at_the_task_file(tmp_path):
    (tmp_path / "shop.db").touch()
    (tmp_path / "shop.yaml").write_text(ENDS)
    source = create_source(read_task(tmp_path / "shop.yaml"))
    assert source.identity() == f"sqlite:{tmp_path / 'shop.db'}"
    source.close()


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"{ENDS}tabels: [a]", "line 3: tabels: unknown key. Did you mean `tables`?"),
        (
            f"{ENDS}tables:\n  - a\n  - name: b\n    were: x",
            "line 6: tables.1.were: unknown key. Did you mean `where`?",
        ),
        (f"{ENDS}spool: {{zzz: 1}}", "Valid here: max."),
        ("sorce: sqlite:///a\ntarget: duckdb:///b", "line 1: sorce: unknown key. Did you mean `source`?"),
        (f"{SOURCE}target:\n  ulr: duckdb:///b", "line 3: target.ulr: unknown key. Did you mean `url`?"),
        (f"{SOURCE}targets:\n  a:\n    url: duckdb:///b\n    mdoe: x", "line 5: targets.a.mdoe: unknown key. Did you"),
        ("target: duckdb:///b\nsource: {url: 'sqlite:///a', astext: a}", "line 2: source.astext: unknown key. Did you"),
        ("source: postgress://a/b\ntarget: duckdb:///b", "Did you mean postgresql://?"),
        ("source: shop.db\ntarget: duckdb:///b", "line 1: source: The source is not a URL."),
        ("target: duckdb:///b", "source: this key is required"),
        (SOURCE, "either `target` or `targets`"),
        (f"{ENDS}targets: {{a: 'duckdb:///b'}}", "either `target` or `targets`"),
        (f"{ENDS}{SOURCE}", "line 3: source: this key is given twice"),
        (f"{ENDS}version: 2", "line 3: version"),
        (f"{ENDS}on_bad_row: skip", "'suspend', 'stop' or 'quarantine'"),
        (f"{ENDS}name: ../up", "line 3: name"),
        (f"{ENDS}tables: []", "line 3: tables"),
        (f"{ENDS}tables:\n#  - a", "line 3: tables"),
        (f"{ENDS}tables:\n  - name: a\n    where:", "line 5: tables.0.where"),
        (f"{SOURCE}target: {{url: 'duckdb:///b', window: 15}}", "a number and a unit"),
        (f"{SOURCE}target: {{url: 'duckdb:///b', after_cycle: [{{sql: a, command: b}}]}}", "exactly one of"),
        (f"{ENDS}tables: [*_log]", "line 3: not valid YAML"),
        (f"{ENDS}\ttags: a", "line 3: not valid YAML"),
        (f"{ENDS}tags: &a [*a]", "20 deep"),
        (f"{ENDS}tags: {'[' * 600}{']' * 600}", "20 deep"),
        (f"{ENDS}tags: ${{TAILRACE_UNSET}}", "line 3: tags: the environment variable TAILRACE_UNSET is not set"),
        (f"{ENDS}tags: ${{file:absent}}", "cannot read ${file:absent}: No such file"),
        ("", "is not a task file"),
        ("- a", "is not a task file"),
        (b"name: caf\xe9\n", "not UTF-8"),
        (b"#" * (MAX_BYTES + 1), "larger than"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_mistake_is_named_with_its_line(text, told):
    assert told in refusal(text)


def test_a_version_may_be_given():
    assert parse(f"version: 1\n{ENDS}").version == 1


def test_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"(?s)No such file.*tailrace init"):
        read_task(tmp_path / "absent.yaml")


@pytest.mark.parametrize("reference", ["${SHOP_PASSWORD}", "${file:password}"])
def test_a_password_may_hold_anything_and_is_never_shown(tmp_path, monkeypatch, reference):
    password = "p@ss/w:rd#%41 ${X}"
    monkeypatch.setenv("SHOP_PASSWORD", password)
    (tmp_path / "password").write_text(f"{password}\n")
    task = parse_task(f"source: postgresql://u:{reference}@db/shop\ntarget: duckdb:///b", tmp_path / "shop.yaml")
    assert unquote(urlsplit(task.source.url).password) == password
    assert "p@ss" not in secrets.redact(f"bad {password}") and "p%40ss" not in secrets.redact(task.source.url)


def test_two_dollars_are_one():
    assert parse(f"{ENDS}tags: $${{HOME}}").tags == ["${HOME}"]


@pytest.mark.parametrize(
    "template",
    [
        "source: postgresql://u:{}@db/shop: x",
        "source: postgress://u:{}@db/shop\ntarget: duckdb:///b",
        "source: {{ulr: 'postgresql://u:{}@db/shop'}}\ntarget: duckdb:///b",
        "source: {{url: 'postgresql://db/shop', password: {}}}\ntarget: duckdb:///b",
        "source: {{postgresql://u:{}@db/shop}}\ntarget: duckdb:///b",
    ],
)
def test_no_error_shows_a_password(template):
    password = "hunter" + "22"
    with pytest.raises(UsageError) as caught:
        parse(template.format(password))
    assert password not in "".join(traceback.format_exception(caught.value))
