"""Three brokers with ACLs on. Every task signs in by SCRAM over TLS, with no more than the documented permissions."""

# ruff: noqa: F811

import json
from contextlib import closing, suppress
from pathlib import Path

import pytest
from confluent_kafka.admin import AclOperation, ResourcePatternType, ResourceType

from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.model.errors import TailraceError, Transient
from tests.harness.waiting import wait_until
from tests.servers.kafka_cluster import DEFAULT_PARTITIONS, DEFAULT_REPLICAS, KafkaCluster
from tests.targets.kafka.conftest import name  # noqa: F401
from tests.targets.kafka.drill import KafkaDrill
from tests.targets.kafka.driver import KafkaDriver

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

MANUAL = Path(__file__).parents[2] / "docs/targets/kafka.md"
OPERATIONS = {
    "Create": AclOperation.CREATE,
    "DescribeConfigs": AclOperation.DESCRIBE_CONFIGS,
    "Read": AclOperation.READ,
    "Write": AclOperation.WRITE,
}
OWN_TOPICS = "Its tables' topics"
CONTROL_TOPICS = "Topics that start with `tailrace_`"
TRANSACTIONAL_ID = "The transactional id `tailrace_TASK.TARGET`"


def documented():
    """Each resource and operation in the manual's table of permissions."""
    table = MANUAL.read_text().partition("| Resource | Operations |\n| --- | --- |\n")[2].partition("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    assert rows, "The manual has no table of permissions."
    return [(resource, operation) for resource, operations in rows for operation in operations.split(", ")]


def login(cluster, prefix, writer, without=None):
    """The options of a new user, for a task whose topics start with `prefix` and whose TASK.TARGET is `writer`."""
    resources = {
        OWN_TOPICS: (ResourceType.TOPIC, f"{prefix}.", ResourcePatternType.PREFIXED),
        CONTROL_TOPICS: (ResourceType.TOPIC, "tailrace_", ResourcePatternType.PREFIXED),
        TRANSACTIONAL_ID: (ResourceType.TRANSACTIONAL_ID, f"tailrace_{writer}", ResourcePatternType.LITERAL),
    }
    granted = [permission for permission in documented() if permission != without]
    return cluster.create_user(
        prefix, [(*resources[resource], OPERATIONS[operation]) for resource, operation in granted]
    )


def driver_for(cluster, name, without=None):
    driver = KafkaDriver(cluster, name)
    driver.options["options"] = login(cluster, name, f"conformance.{name}", without)
    return driver


def retrying(step):
    """As the engine does. A busy machine can make a cluster change its leaders at any time."""

    def done():
        with suppress(Transient):
            return [step()]

    return wait_until(done, "Kafka to recover", timeout=240)[0]


def row(id_):
    return insert(id=str(id_), body=None, n=None)


@pytest.fixture(scope="module")
def brokers():
    with KafkaCluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(brokers):
    brokers.heal()
    return brokers


@pytest.mark.ci
def test_the_documented_permissions_suffice_and_topics_get_the_clusters_defaults(cluster, source, make_task, name):
    source.sql("CREATE TABLE items (id int PRIMARY KEY, n numeric(5, 2)); INSERT INTO items VALUES (1, 1)")
    target = {"url": cluster.url, "options": login(cluster, name, f"{name}.default")}
    task = make_task(source, target, name=name, on_bad_row="quarantine")
    task.run("check").expect(0)
    task.catch_up()
    source.sql("TRUNCATE items; INSERT INTO items VALUES (2, 2), (3, 'NaN')")
    task.catch_up()
    task.run("exceptions").expect(0, "id=3")
    task.run("drop", "--yes").expect(0)

    topic = f"{name}.public.items"
    operations = sorted(json.loads(message.value())["op"] for message in cluster.read(topic))
    assert operations == ["c", "r", *["t"] * DEFAULT_PARTITIONS]
    assert cluster.layout(topic) == [DEFAULT_REPLICAS] * DEFAULT_PARTITIONS
    for control in (f"tailrace_status.{name}.default", f"tailrace_exceptions.{name}.default", "tailrace_owners"):
        assert cluster.layout(control) == [DEFAULT_REPLICAS]


@pytest.mark.ci
@pytest.mark.parametrize(("resource", "operation"), documented())
def test_each_missing_permission_is_named(cluster, cleanup, name, resource, operation):
    driver = driver_for(cluster, name, without=(resource, operation))

    def work():
        rig = Rig(driver, cleanup)
        table = rig.create(rig.table())
        rig.apply(table, row(1))
        # Only this reads a table's topic.
        assert rig.target.occupancy([table])[table.name].has_rows

    with pytest.raises(TailraceError) as caught:
        retrying(work)
    refused = {
        OWN_TOPICS: f"topic {driver.topic()}",
        CONTROL_TOPICS: f"topic tailrace_status.conformance.{name}",
        TRANSACTIONAL_ID: f"transactional id tailrace_conformance.{name}",
    }
    assert f"Grant the task's user {operation} on {refused[resource]}. " in caught.value.fix


@pytest.mark.ci
def test_a_wrong_password_is_not_retried(cluster, name):
    driver = driver_for(cluster, name)
    driver.options["options"]["sasl.password"] = "wrong-one"
    with closing(driver.open("conformance")) as target, pytest.raises(TailraceError, match=r"sasl\.password"):
        retrying(target.peek)


@pytest.mark.ci
def test_partitions_and_replicas_can_be_chosen_and_a_lone_replica_is_warned_of(cluster, cleanup, name):
    driver = driver_for(cluster, name)
    rig = retrying(lambda: Rig(driver, cleanup))
    # The topic of owners is shared with other tests, so it must be made with the cluster's defaults.
    retrying(lambda: Rig(driver, cleanup).create(rig.table("first")))
    table = rig.table()
    driver.options |= {"partitions": 2, "replicas": 1}
    retrying(lambda: Rig(driver, cleanup).create(table))
    assert cluster.layout(driver.topic()) == [1, 1]
    (warning,) = wait_until(lambda: retrying(lambda: rig.target.check([table])), "every broker to know the topic")
    assert warning.warning
    assert f"{driver.topic()} has one replica" in warning.message
    cluster.admin.delete_topics([driver.topic()])[driver.topic()].result()

    driver.options["replicas"] = 4
    with pytest.raises(Transient, match="`replicas`"):
        Rig(driver, cleanup, "too-many")


@pytest.mark.ci
def test_each_change_arrives_once_while_the_leader_the_coordinator_and_the_task_are_killed(
    cluster, source, make_task, name
):
    options = login(cluster, name, f"{name}.default")
    drill = KafkaDrill(cluster, source, make_task, name, options=options)
    # Three brokers leave a small machine little time for the task.
    drill.bank.pause = 0.1
    with drill:
        running = drill.start_streaming()
        # The table without a key has all its messages, in order, on one partition.
        cluster.leader(f"{name}.public.trail").crash()
        drill.expect_progress(running)
        cluster.heal()
        cluster.coordinator().crash()
        drill.expect_progress(running)
        running.kill()
        drill.kill_at("cycle.written")


def test_a_commit_that_loses_its_coordinator_is_whole_and_new_topics_keep_their_replicas(cluster, cleanup, name):
    driver = driver_for(cluster, name)

    def half_way():
        rig = Rig(driver, cleanup)
        table = rig.create(rig.table())
        cycle = rig.begin()
        rig.write(cycle, table, [row(number) for number in range(100)])
        return rig, table, cycle

    rig, table, cycle = retrying(half_way)
    assert rig.target._session.transactions._producer.flush(60) == 0
    victim = cluster.coordinator()
    victim.crash()
    with suppress(Transient):
        rig.commit(cycle)
    is_committed = retrying(lambda: rig.target.open(rig.owner, again=True)).cycle_id == 1
    assert rig.stored(table, "id") == {(str(number),): 1 for number in range(100) if is_committed}

    cluster.wait_until_down(victim)
    retrying(lambda: Rig(driver, cleanup).create(rig.table("later")))
    assert cluster.layout(driver.topic("later")) == [DEFAULT_REPLICAS] * DEFAULT_PARTITIONS
