"""What a task may reach on the server. Nothing here connects to anything."""

from pathlib import Path

import pytest
import yaml

from tailrace.fleet.policy import Forbidden, Policy
from tailrace.model import connector
from tailrace.model.errors import UsageError

REMOTE = "postgresql://repl:pw@db.example/shop"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    (tmp_path / "open").mkdir()
    (tmp_path / "open" / "password").write_text("from-a-file\n")
    (tmp_path / "closed").write_text("not-for-tasks")
    (tmp_path / "open" / "link").symlink_to(tmp_path / "closed")
    monkeypatch.setenv("SHOP_HOST", "db.example")
    monkeypatch.setenv("TAILRACE_TOKEN", "the-servers-own")
    return tmp_path / "open"


def parse(keys, *grants, folder=""):
    text = yaml.safe_dump({"source": REMOTE, "target": REMOTE} | keys, width=1000)
    return Policy.of(g.replace("OPEN", str(folder)) for g in grants).parse(
        text.replace("OPEN", str(folder)), Path("/nowhere/shop.yaml")
    )


def steps(url, **step):
    return {"target": {"url": url, "after_cycle": [step]}}


@pytest.mark.parametrize(
    ("keys", "grant"),
    [
        ({"source": "postgresql://${SHOP_HOST}/shop"}, "env:SHOP_*"),
        ({"source": "postgresql://repl:${file:OPEN/password}@db.example/shop"}, "files:OPEN"),
        ({"source": "sqlite:///OPEN/shop.db"}, "files:OPEN"),
        ({"target": "DuckDB:///OPEN/shop.duckdb"}, "files:OPEN"),
        ({"target": "file://OPEN/lake"}, "files:OPEN"),
        ({"source": f"{REMOTE}?sslmode=verify-full&sslkey=OPEN/key"}, "files:OPEN"),
        ({"source": f"{REMOTE}?passfile=OPEN/password"}, "option:passfile"),
        ({"source": f"{REMOTE}?%73ervice=production"}, "option:service"),
        ({"source": f"{REMOTE}?sslmode=prefer&host=OPEN"}, "option:host"),
        ({"source": "postgresql:///shop"}, "scheme:postgresql"),
        ({"source": "postgresql://repl@:5432/shop"}, "scheme:postgresql"),
        ({"source": "postgresql://%2Fnowhere/shop"}, "scheme:postgresql"),
        ({"source": "postgresql://db.example,/shop"}, "scheme:postgresql"),
        ({"source": {"url": "file://OPEN", "files": {"a": {"path": "a.dat", "copybook": "OPEN/a.cpy"}}}}, "files:OPEN"),
        ({"target": {"url": "kafka://b.example", "options": {"plugin.library.paths": "x"}}}, "option:plugin.*"),
        ({"target": {"url": "kafka://b.example", "iam_region": "eu-west-1"}}, "option:iam_region"),
        ({"target": "s3://bucket/shop"}, "scheme:s3"),
        ({"alerts": [{"when": "stopped", "notify": "slack://a/b/c, syslog://"}]}, "scheme:syslog"),
        ({"alerts": [{"when": "stopped", "notify": "slack://a/b/c?template=OPEN/x"}]}, "option:template"),
        (steps(REMOTE, command="true"), "steps"),
        (steps(REMOTE, python="os:getcwd"), "steps"),
    ],
)
def test_each_way_into_the_server_needs_its_grant(opened, keys, grant):
    with pytest.raises(Forbidden, match=f"--allow {grant.partition(':')[0]}"):
        parse(keys, folder=opened)
    for given in (grant, "all"):
        assert parse(keys, given, folder=opened).name == "shop"


@pytest.mark.parametrize(
    "keys",
    [
        {"tags": ["${file:OPEN/../closed}"]},
        {"tags": ["${file:OPEN/link}"]},
        {"tags": ["${file:password}"]},
        {"tags": ["${TAILRACE_TOKEN}"]},
        {"source": {"url": "file://OPEN", "files": {"a": "../closed"}}},
        {"source": {"url": "file://OPEN", "files": {"a": {"path": "a.dat", "copybook": "OPEN/link"}}}},
        {"target": "duckdb:///relative.duckdb"},
        {"target": "duckdb:///OPEN-too/shop.duckdb"},
        {"target": "file://OPEN/%2e%2e/lake"},
        steps("duckdb:///OPEN/shop.duckdb", sql="select 1"),
    ],
)
def test_a_grant_opens_no_more_than_it_names(opened, keys):
    with pytest.raises(Forbidden) as refused:
        parse(keys, "files:OPEN", "env:*", folder=opened)
    assert "not-for-tasks" not in str(refused.value)


def test_the_servers_own_files_and_token_stay_closed_whatever_is_allowed(opened, tailrace_home):
    for url in (f"sqlite:///{tailrace_home}/fleet/catalog.db", f"sqlite:///{tailrace_home.parent}/*/x"):
        with pytest.raises(Forbidden, match="own files"):
            parse({"source": url}, "all")
    assert "TAILRACE_TOKEN" not in Policy.of(["all"]).environment({"TAILRACE_TOKEN": "x"})
    assert set(Policy().environment({"PATH": "/bin", "HOME": "/h", "PGPASSWORD": "x"})) == {"PATH", "TAILRACE_HOME"}


@pytest.mark.parametrize(
    "keys",
    [
        {"source": "postgresql://repl:p%40ss@[::1]:5432,db2.example/shop?sslmode=verify-full&sslrootcert=system"},
        {"tuning": {"load_threads": 2, "load_rate": "10MB/s"}},
        steps(REMOTE, sql="select 1"),
        steps(REMOTE, webhook="https://orchestrator.example/runs"),
    ],
)
def test_an_ordinary_task_needs_no_grant(keys):
    assert parse(keys).name == "shop"


def test_a_mistyped_grant_or_name_is_refused():
    for grant in ("file:/tmp", "env", "files:/no/such/folder"):
        with pytest.raises(UsageError, match="--allow"):
            Policy.of([grant])
    with pytest.raises(UsageError, match="calls itself other"):
        parse({"name": "other"})


def test_a_connector_that_vouches_for_nothing_is_refused(monkeypatch):
    class PlugInOptions(connector.Options):
        region: str = ""

    plug_in = connector.Connector("Plug-in", "nowhere:nothing", "", "", "", options=PlugInOptions)
    find = connector.find
    monkeypatch.setattr(connector, "find", lambda role, scheme: plug_in if scheme == "plug" else find(role, scheme))
    keys = {"target": {"url": "plug://db.example/shop", "region": "eu"}}
    with pytest.raises(Forbidden, match="--allow scheme:plug"):
        parse(keys)
    with pytest.raises(Forbidden, match="--allow option:region"):
        parse(keys, "scheme:plug")
    assert parse(keys, "scheme:plug", "option:region").name == "shop"


def test_an_option_is_harmless_only_for_the_connector_that_says_so():
    assert parse({"target": "databricks://token:t@host.example?http_path=/sql/1&catalog=main"}).name == "shop"
    with pytest.raises(Forbidden, match="--allow option:http_path"):
        parse({"target": f"{REMOTE}?http_path=/sql/1"})
