"""Signing in as to Amazon MSK: AWS's signer with dummy keys, and a real broker that checks the signatures."""

# ruff: noqa: F811

import time
from contextlib import closing

import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.model.errors import TailraceError
from tests.harness.waiting import wait_until
from tests.servers.kafka_iam import ACCESS_KEY, REGION, SECRET_KEY, IamKafkaServer
from tests.servers.process import LOOPBACK
from tests.targets.kafka.conftest import name, no_aws_credentials  # noqa: F401
from tests.targets.kafka.driver import KafkaDriver

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

TOKEN_SECONDS = 15


@pytest.fixture(scope="module")
def server():
    with IamKafkaServer() as started:
        yield started


@pytest.fixture
def driver(server, name, no_aws_credentials, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    made = KafkaDriver(server, name)
    made.url = f"kafka://{LOOPBACK}:{server.secure_port}"
    made.options |= {"iam_region": REGION, "options": {"ssl.ca.location": str(server.authority)}}
    return made


def test_an_idle_task_renews_its_token_and_control_topics_do_without_refused_settings(
    server, driver, cleanup, monkeypatch
):
    monkeypatch.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", TOKEN_SECONDS)
    rig = Rig(driver, cleanup)
    table = rig.create(rig.table())
    rig.apply(table, insert(id="1", body=None, n=None))
    last_expiry = max(server.expiries())
    wait_until(lambda: time.time() > last_expiry + 1, "every token so far to expire")
    assert max(server.expiries()) > last_expiry
    rig.apply(table, insert(id="2", body=None, n=None))
    assert rig.stored(table, "id") == {("1",): 1, ("2",): 1}
    assert rig.target._cluster.rules(f"tailrace_status.conformance.{driver.name}").policy == {"compact"}


def test_a_wrong_key_is_refused_for_good(driver, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret-key")
    with closing(driver.open("conformance")) as target, pytest.raises(TailraceError, match="IAM policy") as caught:
        target.peek()
    assert type(caught.value) is TailraceError
