"""The two examples, as they are written, from the command line."""

import json

import pytest

from tests.harness.command import Command
from tests.harness.duckdb_file import DuckDBFile
from tests.harness.example import copy_example
from tests.servers.azurite import AzuriteServer

pytestmark = pytest.mark.heavy


def command(task, verb="run"):
    flags = ["--until-caught-up"] if verb == "run" else []
    Command([verb, task.name, *flags], task.parent).wait().expect(0)


def test_azure_sql_to_blob(simulate, cleanup, tmp_path, monkeypatch):
    database, azurite = simulate("sqlserver"), cleanup.enter_context(AzuriteServer())
    database.set("edition", 5)
    database.set("tier", "S3")
    database.create("People", {"id": "int", "name": "nvarchar(50)"})
    database.insert("People", (1, "Ada"), (2, "Alan"))
    container, task = azurite.create_container(), copy_example("azure-sql-to-blob", tmp_path) / "task.yaml"
    monkeypatch.setenv("SOURCE_URL", database.url)
    monkeypatch.setenv("CONTAINER", container)
    account = "BlobEndpoint={endpoint}/{access_key};AccountName={access_key};AccountKey={secret_key}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account.format(**azurite.options()))
    command(task)
    for name in ("Ada B.", "Ada King", "Ada Lovelace"):
        with database.begin() as writer:
            writer.update("People", 1, (1, name))
    database.insert("People", (3, "Briefly"))
    with database.begin() as writer:
        writer.delete("People", 3)
        writer.delete("People", 2)
    command(task)
    blobs = azurite.client().get_container_client(container)
    names = [name for name in blobs.list_blob_names(name_starts_with="shop/dbo/People/") if name.endswith(".jsonl")]
    rows = [json.loads(line) for name in names for line in blobs.download_blob(name).readall().splitlines()]
    assert [(row["_op"], row["name"]) for row in sorted(rows, key=lambda row: row["_seq"])] == [
        ("load", "Ada"),
        ("load", "Alan"),
        ("update_before", "Ada"),
        ("update", "Ada Lovelace"),
        ("delete", "Alan"),
    ]


def test_salesforce_to_bronze(org, tmp_path, monkeypatch):
    org.create("Account", {"Name": "string", "Phone": "phone"})
    org.write("Account", "001A", Name=" Acme ", Phone="+1 (555) 010-0001")
    org.write("Account", "001B", Name="Globex")
    folder = copy_example("salesforce-to-bronze", tmp_path)
    task, warehouse = folder / "task.yaml", DuckDBFile(folder / "warehouse.duckdb")
    monkeypatch.setenv("SSL_CERT_FILE", org.options["ca_file"])
    monkeypatch.setenv("SOURCE_URL", org.url)
    monkeypatch.setenv("CLIENT_ID", org.options["client_id"])
    monkeypatch.setenv("CLIENT_SECRET", org.options["client_secret"])
    command(task)
    assert warehouse.sql("FROM silver.accounts ORDER BY id") == [
        ("001A", "Acme", "15550100001"),
        ("001B", "Globex", None),
    ]
    org.delete("Account", "001A")
    org.write("Account", "001B", Phone="555-02")
    org.write("Account", "001C", Name="Initech")
    command(task)
    assert warehouse.sql("FROM silver.accounts ORDER BY id") == [("001B", "Globex", "55502"), ("001C", "Initech", None)]
    assert warehouse.sql("SELECT Id FROM bronze.Account WHERE _deleted") == [("001A",)]
    command(task, "verify")
