"""Whatever is killed, a read_committed consumer sees each change once, and those of one key in order."""

import time

import pytest

from tests.servers.kafka import KafkaServer
from tests.targets.kafka.drill import KafkaDrill


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_killed_around_commits_and_local_state_deleted(kafka, source, make_task, name):
    with KafkaDrill(kafka, source, make_task, name) as drill:
        drill.kill_at("cycle.written")
        drill.kill_at("cycle.committed")
        drill.delete_local_state()
        drill.kill_at("cycle.written", 3)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_killed_at_every_failpoint(kafka, source, make_task, name):
    with KafkaDrill(kafka, source, make_task, name) as drill:
        drill.kill_at_every_failpoint()


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_broker_crashes(source, make_task, name):
    # A broker cannot come back until its last session with the controller has ended.
    with (
        KafkaServer(settings={"broker.session.timeout.ms": 10_000}) as server,
        KafkaDrill(server, source, make_task, name) as drill,
    ):
        running = drill.start_streaming()
        server.crash()
        time.sleep(15)
        server.start()
        drill.expect_progress(running)
        running.stop()


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_transaction_that_outlasts_the_brokers_limit_arrives_once_across_a_kill(kafka, source, make_task, name):
    source.sql("CREATE TABLE items (id int PRIMARY KEY)")
    task = make_task(source, {"url": kafka.url, "options": {"transaction.timeout.ms": 2000}}, name=name)
    task.catch_up()
    source.sql("INSERT INTO items SELECT generate_series(1, 400000)")
    task.run("run", env={"TAILRACE_FAILPOINT": "cycle.written"}, timeout=600)
    assert 0 < len(kafka.read(f"{name}.public.items", patience=1)) < 400_000
    task.catch_up(timeout=600)
    assert [message.key() for message in kafka.read(f"{name}.public.items")] == [
        b'{"id":%d}' % id_ for id_ in range(1, 400_001)
    ]
