"""A secret in `${file:}` is read again at the next connection."""

from contextlib import closing

import pytest

from tailrace.model.errors import TailraceError, Transient
from tailrace.model.secrets import redact
from tailrace.task_connectors import create_source, create_target
from tailrace.taskfile import parse_task
from tests.harness.compare import assert_equal
from tests.harness.live import live
from tests.servers.minio import MinioServer
from tests.servers.mysql import MariaDBServer
from tests.servers.process import LOOPBACK

OLD = "old p@ss/word"
NEW = "new p@ss/word"
IN_FILE = "${file:secret}"


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_text(OLD)
    return path


@pytest.fixture
def end(tmp_path, secret):
    """Makes a source or a target from its settings in YAML."""

    def make(role, text):
        ends = {"source": "sqlite:///a.db", "target": "duckdb:///b.duckdb", role: text}
        settings = parse_task("".join(f"{key}: {value}\n" for key, value in ends.items()), tmp_path / "shop.yaml")
        return create_source(settings) if role == "source" else create_target(settings, "default")

    return make


@pytest.mark.heavy
def test_a_task_outlives_a_rotation_at_both_ends(own_postgres, make_task, secret, caplog):
    server = own_postgres(password="admin-password")
    source = server.create_database()
    target = server.create_database()
    role = server.create_role(f"SUPERUSER PASSWORD '{OLD}'")
    source.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    start = f"{role}:{IN_FILE}@{LOOPBACK}:{server.port}"
    task = make_task(f"postgresql://{start}/{source.name}", {"url": f"postgresql://{start}/{target.name}"})
    with live(task) as running:
        secret.write_text(NEW + "\n")
        server.admin.sql(f"ALTER ROLE {role} PASSWORD '{NEW}'")
        server.admin.sql("SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = %s", [role])
        source.sql("INSERT INTO t VALUES (2)")
        task.edit(tags=["edited"])
        running.sync()
        assert running.running.status().tags == ["edited"]
    assert_equal(source, target)
    assert NEW not in redact(NEW)


@pytest.mark.heavy
def test_mysql_and_sqlalchemy_sign_in_with_the_new_password(end, secret):
    with MariaDBServer() as server:
        database = server.create_database()
        user = server.create_user("ALL ON *.*", password=OLD)
        place = f"{user}:{IN_FILE}@{LOOPBACK}:{server.port}/{database.name}"
        targets = [end("target", f"{scheme}://{place}") for scheme in ("mariadb", "sql+mysql+pymysql")]
        server.admin.sql(f"ALTER USER {user}@'{LOOPBACK}' IDENTIFIED BY %s", [NEW])
        for target in targets:
            secret.write_text(OLD)
            with closing(target):
                with pytest.raises(TailraceError, match="Access denied"):
                    target.peek()
                secret.write_text(NEW)
                assert target.peek().position is None


@pytest.mark.heavy
def test_an_object_store_takes_the_new_key(end, secret):
    with MinioServer() as server:
        options = server.options()
        bucket = server.create_bucket()
        keys = f"endpoint: '{options['endpoint']}', access_key: {options['access_key']}, secret_key: '{IN_FILE}'"
        with closing(end("target", f"{{url: 's3://{bucket}/lake', {keys}}}")) as target:
            with pytest.raises(TailraceError, match="credentials") as refused:
                target.open("owner", False)
            assert not isinstance(refused.value, Transient)
            secret.write_text(options["secret_key"])
            assert target.open("owner", False).position is None


def test_drivers_without_a_server_here_are_given_the_new_secret(end, secret):
    login = f"user:{IN_FILE}@{LOOPBACK}"
    sqlserver = end("source", f"sqlserver://{login}/shop")
    db2 = end("source", f"db2://{login}/shop")
    oracle = end("source", f"oracle://{login}/shop")
    salesforce = end("source", f"{{url: 'salesforce://{LOOPBACK}', client_id: app, client_secret: '{IN_FILE}'}}")
    kafka = end("target", f"{{url: 'kafka://{LOOPBACK}:1', options: {{sasl.password: '{IN_FILE}'}}}}")

    def given():
        return [
            sqlserver.server._keywords(),
            db2.server._keywords(),
            oracle._server.address.password,
            salesforce._client._grant()["client_secret"],
            kafka._settings.producer()["sasl.password"],
        ]

    assert all(OLD in text for text in given())
    secret.write_text(NEW)
    assert all(NEW in text for text in given())
    # A file that is being replaced leaves the last value in force.
    secret.write_text("")
    assert all(NEW in text for text in given())
    secret.unlink()
    assert all(NEW in text for text in given())
