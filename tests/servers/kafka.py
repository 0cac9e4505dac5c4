"""A throwaway Apache Kafka broker that is its own controller, and an independent reader of its topics."""

import time
from contextlib import closing
from functools import cached_property

import trustme
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from tests.harness.waiting import wait_until
from tests.servers import maven
from tests.servers.process import LOOPBACK, Server, free_port
from tests.servers.proxy import Proxy

VERSION = "4.4.0"
USER = "tailrace"
PASSWORD = "open-sesame"
SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "sasl.enabled.mechanisms": "PLAIN",
    "listener.name.sasl_ssl.plain.sasl.jaas.config": (
        f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
    ),
    "ssl.keystore.type": "PKCS12",
    "ssl.keystore.password": PASSWORD,
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "num.network.threads": 1,
    "num.io.threads": 2,
    "controlled.shutdown.enable": "false",
    # An overloaded machine must not look like a dead broker.
    "broker.session.timeout.ms": 120_000,
}
_CLUSTER_ID = "dGFpbHJhY2UtdGVzdGluZw"
_STARTED = "Kafka Server started"


def class_path():
    return maven.class_path(f"org.apache.kafka:kafka_2.13:{VERSION}", "org.slf4j:slf4j-simple:1.7.36")


class KafkaTopics:
    """Looks at, creates and reads the topics of the `brokers` that a subclass names."""

    @cached_property
    def admin(self):
        return AdminClient({"bootstrap.servers": self.brokers, "log_level": 0, "allow.auto.create.topics": False})

    def topics(self):
        return self.admin.list_topics(timeout=60).topics

    def create_topic(self, name, partitions=1, **settings):
        settings = {key.replace("_", "."): str(value) for key, value in settings.items()}
        self.admin.create_topics([NewTopic(name, partitions, config=settings)])[name].result()

        def led():
            found = self.topics().get(name)
            return found and not found.error and all(each.leader >= 0 for each in found.partitions.values())

        wait_until(led, f"topic {name}")

    def configure_topic(self, name, **settings):
        changes = [
            ConfigEntry(key.replace("_", "."), str(value), incremental_operation=AlterConfigOpType.SET)
            for key, value in settings.items()
        ]
        resource = ConfigResource("topic", name, incremental_configs=changes)
        (done,) = self.admin.incremental_alter_configs([resource]).values()
        done.result()

    def read(self, topic, *, patience=None):
        """What a read_committed consumer gets, partition after partition.

        A commit's marker arrives a moment after it, so open transactions are waited out, or for `patience` seconds.
        """
        found = self.topics().get(topic)
        if found is None:
            return None
        settings = {"group.id": "reader", "isolation.level": "read_committed", "enable.partition.eof": True}
        quiet = {"log_level": 0, "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        messages, unread, deadline = [], set(found.partitions), time.monotonic() + 60
        with closing(Consumer({"bootstrap.servers": self.brokers, **settings, **quiet})) as consumer:
            consumer.assign([TopicPartition(topic, number, 0) for number in unread])
            blocked, started = set(), time.monotonic()
            while unread and not (patience is not None and unread <= blocked and time.monotonic() > started + patience):
                assert time.monotonic() < deadline, f"Topic {topic} has an open transaction, or cannot be read."
                for message in consumer.consume(10_000, 0.01):
                    if message.error() is None:
                        messages.append(message)
                        deadline = time.monotonic() + 60
                        continue
                    assert message.error().name() == "_PARTITION_EOF", message.error()
                    _, end = consumer.get_watermark_offsets(TopicPartition(topic, message.partition()), cached=True)
                    blocked.add(message.partition())
                    if message.offset() >= end:
                        unread.discard(message.partition())
        return sorted(messages, key=lambda message: (message.partition(), message.offset()))


class KafkaServer(Server, KafkaTopics):
    """`secure_port` wants TLS, which `authority` verifies, and SASL. Clients of `proxy` stay behind it."""

    def __init__(self, *, tuned=False, settings=None, issuer=None):
        super().__init__()
        self._tuned = tuned
        self._issuer = issuer or trustme.CA()
        self.secure_port = free_port()
        self.authority = self.folder / "authority.pem"
        self.proxy = Proxy(free_port())
        self.brokers = f"{LOOPBACK}:{self.port}"
        self.controller = f"{LOOPBACK}:{free_port()}"
        self.url = f"kafka://{self.brokers}"
        listeners = f"PLAINTEXT://{self.brokers},SASL_SSL://{LOOPBACK}:{self.secure_port},PROXIED://{LOOPBACK}:"
        own = {
            "node.id": 0,
            "controller.quorum.voters": f"0@{self.controller}",
            "listeners": f"{listeners}{self.proxy.server_port},CONTROLLER://{self.controller}",
            "advertised.listeners": f"{listeners}{self.proxy.port}",
            "ssl.keystore.location": self.folder / "broker.p12",
            "log.dirs": self.folder / "data",
        }
        self.settings = SETTINGS | own | (settings or {})

    def __exit__(self, *failure):
        vars(self).pop("admin", None)
        super().__exit__(*failure)
        self.proxy.__exit__(*failure)

    def initialise(self):
        self.proxy.__enter__()
        self.write_file(self.authority.name, self._issuer.cert_pem.bytes().decode())
        issued = self._issuer.issue_cert(LOOPBACK)
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        certificate = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes())
        locked = serialization.BestAvailableEncryption(PASSWORD.encode())
        store = pkcs12.serialize_key_and_certificates(b"broker", key, certificate, None, locked)
        self.write_file("broker.p12", "").write_bytes(store)
        self.write_file("server.properties", "".join(f"{name}={value}\n" for name, value in self.settings.items()))
        format_storage = ["format", "--cluster-id", _CLUSTER_ID, "--config", "server.properties"]
        self.run_program(*self._java("kafka.tools.StorageTool", *format_storage))

    def _java(self, *arguments):
        options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
        if not self._tuned:
            # The optimising compiler costs a short test more than it gives back.
            options += ["-XX:TieredStopAtLevel=1", "-Xverify:none"]
        # Classes of our own for the broker go in its folder.
        return ["java", *options, "-cp", f"{class_path()}:{self.folder}", *arguments]

    def command(self):
        self._starts = self.log.count(_STARTED)
        return self._java("kafka.Kafka", "server.properties")

    def is_ready(self):
        return self.log.count(_STARTED) > self._starts
