"""Three Kafka brokers with ACLs on. Their plain ports are the administrator's, and their secure ports take SCRAM."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import trustme
from confluent_kafka import KafkaException
from confluent_kafka.admin import (
    AclBinding,
    AclPermissionType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from tests.harness.waiting import wait_until
from tests.servers.kafka import PASSWORD, KafkaServer, KafkaTopics
from tests.servers.process import LOOPBACK

BROKERS = 3
DEFAULT_PARTITIONS = 4
DEFAULT_REPLICAS = 3
_SETTINGS = {
    "num.partitions": DEFAULT_PARTITIONS,
    "default.replication.factor": DEFAULT_REPLICAS,
    "min.insync.replicas": 2,
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "sasl.enabled.mechanisms": "SCRAM-SHA-512",
    "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
        "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    ),
    # A killed broker is replaced once its session ends. A shorter one would end by itself on a busy machine.
    "broker.session.timeout.ms": 6000,
    "broker.heartbeat.interval.ms": 500,
    "controller.quorum.fetch.timeout.ms": 3000,
    "initial.broker.registration.timeout.ms": 180_000,
    "auto.leader.rebalance.enable": "false",
    # Followers otherwise take up to half a second to start on a new topic.
    "replica.fetch.wait.max.ms": 100,
    "replica.fetch.backoff.ms": 100,
}


class KafkaCluster(KafkaTopics):
    def __init__(self):
        issuer = trustme.CA()
        self.servers = [KafkaServer(issuer=issuer, settings=_SETTINGS) for _ in range(BROKERS)]
        voters = ",".join(f"{number}@{server.controller}" for number, server in enumerate(self.servers))
        for number, server in enumerate(self.servers):
            server.settings |= {"node.id": number, "controller.quorum.voters": voters}
        self.brokers = ",".join(server.brokers for server in self.servers)
        self.url = "kafka://" + ",".join(f"{LOOPBACK}:{server.secure_port}" for server in self.servers)
        self._stack = ExitStack()

    def __enter__(self):
        # No broker is ready until most of the controllers are up, so they start together.
        with ExitStack() as stack:
            with ThreadPoolExecutor(BROKERS) as pool:
                list(pool.map(stack.enter_context, self.servers))
            wait_until(lambda: len(self.admin.list_topics(timeout=60).brokers) == BROKERS, "the brokers to meet")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        vars(self).pop("admin", None)
        self._stack.close()

    def create_user(self, user, permissions):
        """Returns its `options`. A permission is a resource's type, name and pattern, and an operation."""
        credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        upsertion = UserScramCredentialUpsertion(user, credential, PASSWORD.encode())
        self.admin.alter_user_scram_credentials([upsertion])[user].result()
        bindings = [
            AclBinding(kind, name, pattern, f"User:{user}", "*", operation, AclPermissionType.ALLOW)
            for kind, name, pattern, operation in permissions
        ]
        for created in self.admin.create_acls(bindings).values():
            created.result()
        self._spread_news()
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.servers[0].authority),
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": user,
            "sasl.password": PASSWORD,
        }

    def _spread_news(self):
        """Brokers apply changes batch by batch, so one that has a second new topic has all that preceded the first."""
        for _ in range(2):
            topic = f"marker-{uuid.uuid4().hex}"
            self.create_topic(topic)
            for server in self.servers:
                wait_until((server.folder / "data" / f"{topic}-0").exists, "a broker to hear of a topic")

    def leader(self, topic):
        """The server that leads the topic's first partition."""
        return self.servers[self._partitions(topic)[0].leader]

    def coordinator(self):
        """Of every transaction, since their topic has one partition."""
        return self.leader("__transaction_state")

    def layout(self, topic):
        """The number of replicas of each partition."""
        return [len(partition.replicas) for partition in self._partitions(topic).values()]

    def _partitions(self, topic):
        def led():
            with suppress(KafkaException):
                found = self.admin.list_topics(topic, timeout=5).topics[topic].partitions
                return all(partition.leader >= 0 for partition in found.values()) and found

        return wait_until(led, f"topic {topic} to have leaders")

    def wait_until_down(self, server):
        def is_dropped():
            with suppress(KafkaException):
                return self.servers.index(server) not in self.admin.list_topics(timeout=5).brokers

        wait_until(is_dropped, "the cluster to drop a broker", timeout=120)

    def heal(self):
        """Starts the brokers that are down, and waits until every replica is in sync."""
        for server in self.servers:
            server.start()

        def in_sync():
            partitions = [each for topic in self.topics().values() for each in topic.partitions.values()]
            return all(len(each.isrs) == len(each.replicas) for each in partitions)

        wait_until(in_sync, "the replicas to catch up", timeout=120, interval=0.2)
