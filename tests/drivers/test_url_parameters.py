"""A parameter in a URL is honoured or refused, never ignored. Nothing here connects."""

import sys

import pytest

from tailrace.model import connector
from tailrace.model.errors import UsageError
from tailrace.task_connectors import create_source, create_target
from tailrace.taskfile import task_from_values
from tests.harness.command import Command
from tests.simulators.sources.ibmi.driver import pyodbc

URLS = {
    "file": "file:///x",
    "sqlite": "sqlite:///x.db",
    "duckdb": "duckdb:///x.duckdb",
    "sql": "sql+sqlite:///x.db",
    "kafka": "kafka://127.0.0.1:1",
    "salesforce": "salesforce://127.0.0.1:1",
    "ibmi": "ibmi://user:secret@127.0.0.1/LIBRARY",
    "hdfs": "hdfs://127.0.0.1:1/x",
    **{scheme: f"{scheme}://bucket/x" for scheme in ("s3", "az", "gs")},
}
LEFT_TO_THE_DRIVER = ("sqlserver", "synapse")
"""Their driver refuses an unknown keyword itself, when it connects."""
ENDS = [(role, scheme) for role in ("source", "target") for scheme in connector.schemes(role)]


def create(role, url):
    end = {"url": url, "client_id": "a", "client_secret": "b"} if url.startswith("salesforce") else url
    task = task_from_values({"source": "sqlite:///a.db", "target": "duckdb:///b.duckdb", role: end})
    return create_source(task) if role == "source" else create_target(task, "default")


@pytest.mark.parametrize(("role", "scheme"), [end for end in ENDS if end[1] not in LEFT_TO_THE_DRIVER])
def test_no_connector_takes_a_parameter_that_it_does_not_know(role, scheme, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyodbc", pyodbc)
    url = URLS.get(scheme, f"{scheme}://user:secret@127.0.0.1:1/shop")
    with pytest.raises(UsageError) as refused:
        create(role, f"{url}?window=1m")
    assert "window" in refused.value.message or "beside `url`" in refused.value.fix


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("sqlserver://u:p@127.0.0.1:1/shop?Database=other", "belongs before the"),
        ("sqlserver://127.0.0.1:1/shop?UID=etl", "belongs before the"),
        ("sqlserver://u:p@127.0.0.1:1/shop?Encrypt=yes&encrypt=no", "an option twice"),
        ("db2://u:p@127.0.0.1:1/shop?sslmode=require", "unknown option, SSLMODE"),
        ("db2://u:p@127.0.0.1:1/shop?Database=other", "unknown option, DATABASE"),
    ],
)
def test_a_parameter_that_would_be_overruled_is_refused(url, complaint):
    with pytest.raises(UsageError, match=complaint):
        create("source", url)


def test_a_known_keyword_is_taken_in_any_case():
    source = create("source", "db2://u:p@127.0.0.1:1/shop?Security=SSL&SSLServerCertificate=/etc/ca.pem")
    assert source.server.address.options == {"Security": "SSL", "SSLServerCertificate": "/etc/ca.pem"}


@pytest.mark.heavy
def test_a_run_makes_no_folder_of_a_urls_parameters(tmp_path):
    (tmp_path / "in.csv").write_text("id\n1\n")
    (tmp_path / "t.yaml").write_text(f"source: file://in.csv\ntarget: file://{tmp_path}/x?format=json&window=1m\n")
    Command(["run", "t.yaml", "--until-caught-up"], tmp_path).wait().expect(2, "go beside `url`")
    assert list(tmp_path.glob("x*")) == []
