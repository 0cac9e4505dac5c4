"""A throwaway Apache Kafka broker with its ZooKeeper, and an independent reader of its topics."""

import socket
import time
import warnings
from contextlib import closing
from functools import cached_property

import trustme
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from tests.harness.waiting import wait_until
from tests.servers import kafka_programs
from tests.servers.process import LOOPBACK, Server, free_port
from tests.servers.proxy import Proxy

USER, PASSWORD = "tailrace", "open-sesame"
SETTINGS = {
    "broker.id": 0,
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "controlled.shutdown.enable": "false",
    # An overloaded machine must not look like a dead broker.
    "zookeeper.session.timeout.ms": 120_000,
}


def _java(*arguments, tuned):
    # The optimising compiler costs a short test more than it gives back.
    quick = [] if tuned else ["-XX:TieredStopAtLevel=1", "-Xverify:none"]
    options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dzookeeper.jmx.log4j.disable=true", *quick]
    return [kafka_programs.java(8), *options, "-cp", f"{kafka_programs.broker_jars()}/*", *arguments]


class ZooKeeper(Server):
    def command(self):
        settings = f"clientPort={self.port}\nclientPortAddress={LOOPBACK}\ndataDir={self.folder}\n"
        settings += "tickTime=3000\nmaxSessionTimeout=120000\n"
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        return _java("-Dzookeeper.forceSync=no", main, self.write_file("zoo.cfg", settings), tuned=False)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


class KafkaServer(Server):
    """`secure_port` wants TLS, which `authority` verifies, and SASL. Clients of `proxy` stay behind it."""

    def __init__(self, *, tuned=False, settings=None):
        super().__init__()
        self._settings = SETTINGS | (settings or {})
        self._tuned, self._zookeeper = tuned, ZooKeeper()
        self.secure_port, self.authority = free_port(), self.folder / "authority.pem"
        self.proxy = Proxy(free_port())
        self.brokers = f"{LOOPBACK}:{self.port}"
        self.url = f"kafka://{self.brokers}"

    def __exit__(self, *failure):
        vars(self).pop("admin", None)
        super().__exit__(*failure)
        self._zookeeper.__exit__(*failure)
        self.proxy.__exit__(*failure)

    def initialise(self):
        self.proxy.__enter__()
        self._zookeeper.__enter__()
        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        self.write_file(self.authority.name, authority.cert_pem.bytes().decode())
        issued = authority.issue_cert(LOOPBACK, key_type=trustme.KeyType.RSA)
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
        certificate = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes())
        locked = serialization.BestAvailableEncryption(PASSWORD.encode())
        store = pkcs12.serialize_key_and_certificates(b"broker", key, certificate, None, locked)
        self.write_file("broker.p12", "").write_bytes(store)

    def command(self):
        listeners = f"PLAINTEXT://{self.brokers},SASL_SSL://{LOOPBACK}:{self.secure_port},PROXIED://{LOOPBACK}:"
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        settings = self._settings | {
            "listeners": f"{listeners}{self.proxy.server_port}",
            "advertised.listeners": f"{listeners}{self.proxy.port}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,PROXIED:PLAINTEXT",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": self.folder / "broker.p12",
            "ssl.keystore.password": PASSWORD,
            "log.dirs": self.folder / "data",
            "zookeeper.connect": f"{LOOPBACK}:{self._zookeeper.port}",
        }
        self._starts = self.log.count("] started\n") if (self.folder / "server.log").exists() else 0
        path = self.write_file("server.properties", "".join(f"{name}={value}\n" for name, value in settings.items()))
        return _java("kafka.Kafka", path, tuned=self._tuned)

    def is_ready(self):
        return self.log.count("] started\n") > self._starts

    @cached_property
    def admin(self):
        return AdminClient({"bootstrap.servers": self.brokers, "log_level": 0, "allow.auto.create.topics": False})

    def topics(self):
        return self.admin.list_topics(timeout=60).topics

    def create_topic(self, name, partitions=1, **settings):
        settings = {key.replace("_", "."): str(value) for key, value in settings.items()}
        self.admin.create_topics([NewTopic(name, partitions, 1, config=settings)])[name].result()

        def led():
            found = self.topics().get(name)
            return found and not found.error and all(each.leader >= 0 for each in found.partitions.values())

        wait_until(led, f"topic {name}")

    def configure_topic(self, name, **settings):
        changes = {key.replace("_", "."): str(value) for key, value in settings.items()}
        with warnings.catch_warnings(action="ignore"):  # Its successor needs a newer broker.
            (done,) = self.admin.alter_configs([ConfigResource("topic", name, changes)]).values()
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
