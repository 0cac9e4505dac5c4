import os
import uuid

import pytest

from tests.servers.kafka import KafkaServer
from tests.servers.kafka_registry import RegistrySimulator
from tests.targets.kafka.driver import CuttableProducer, KafkaDriver


@pytest.fixture(scope="session")
def kafka():
    with KafkaServer() as server:
        yield server


@pytest.fixture
def registry():
    with RegistrySimulator() as simulator:
        yield simulator


@pytest.fixture
def name():
    """For a task, and so for its topics: the broker is shared."""
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture
def driver(kafka, name, monkeypatch):
    # On an overloaded machine, a commit's marker can be late for a `peek` that follows at once.
    monkeypatch.setattr("tailrace.targets.kafka.topic_reader._SETTLE_SECONDS", 25)
    monkeypatch.setattr("tailrace.targets.kafka.transactions.Producer", CuttableProducer)
    return KafkaDriver(kafka, name)


@pytest.fixture
def no_aws_credentials(monkeypatch, tmp_path):
    """Leaves AWS's SDK nowhere to look: no variable, no file and no metadata service."""
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for variable in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(variable, str(tmp_path / "absent"))
