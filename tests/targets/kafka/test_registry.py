"""Signing in to the Schema Registry by OAuth, and asking it about a schema under a transitive mode."""

import json
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tailrace.fleet.masking import masked, unmasked
from tailrace.fleet.policy import Forbidden, Policy
from tailrace.model.errors import TableError, TailraceError, Transient, UsageError
from tailrace.targets.kafka.registry import Registry
from tests.servers.kafka_registry import IssuerSimulator

ISSUER = "bearer.auth.issuer.endpoint.url"
OAUTH = {
    ISSUER: "https://login.example/token",
    "bearer.auth.client.id": "etl",
    "bearer.auth.client.secret": "hunter22",
    "bearer.auth.scope": "registry",
    "bearer.auth.logical.cluster": "lsrc-1",
    "bearer.auth.identity.pool.id": "pool-2",
}


@pytest.fixture
def issuer(registry):
    with IssuerSimulator(b"etl:hunter22") as registry.issuer:
        yield registry.issuer


@pytest.fixture
def signed_in(registry, issuer, cleanup):
    return cleanup.enter_context(closing(Registry(registry.url, OAUTH | {ISSUER: issuer.url})))


def record(**types):
    fields = [{"name": name, "type": ["null", type_], "default": None} for name, type_ in types.items()]
    return json.dumps({"type": "record", "name": "Row", "fields": fields})


def test_a_token_is_kept_until_it_is_old_or_withdrawn(signed_in, registry, issuer, monkeypatch):
    now = time.time()
    for seconds, token in ((0, "granted-1"), (3000, "granted-1"), (3500, "granted-2")):
        monkeypatch.setattr("tailrace.drivers.oauth.time", SimpleNamespace(time=lambda s=seconds: now + s))
        assert signed_in.register("subject", '"int"') == 1
        assert registry.headers["Authorization"] == f"Bearer {token}"
    issuer.valid.clear()
    assert signed_in.register("subject", '"int"') == 1
    assert issuer.forms == [{"grant_type": ["client_credentials"], "scope": ["registry"]}] * 3
    assert registry.headers["target-sr-cluster"] == "lsrc-1"
    assert registry.headers["Confluent-Identity-Pool-Id"] == "pool-2"


def test_refusals_are_lasting_and_show_no_secret_and_an_outage_is_retried(signed_in, registry, issuer):
    issuer.outages = 1
    with pytest.raises(Transient, match="gave no token"):
        signed_in.register("subject", '"int"')
    registry.issuer = SimpleNamespace(valid=())
    with pytest.raises(TailraceError, match=r"Bearer \*\*\*\.\n.*identity\.pool\.id") as by_registry:
        signed_in.register("subject", '"int"')
    issuer.login = b"etl:rotated"
    with pytest.raises(TailraceError, match="refused the client's id and secret") as by_issuer:
        signed_in.register("subject", '"int"')
    for caught in (by_registry, by_issuer):
        assert type(caught.value) is TailraceError
        assert "hunter22" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bearer.auth.client.secret": ""}, "client.secret is missing"),
        ({ISSUER: "login.example"}, "not an http"),
        ({"bearer.auth.token": "fixed"}, "one way"),
    ],
)
def test_mistakes_in_oauths_options_are_named(changes, words):
    with pytest.raises(UsageError, match=words):
        Registry("https://registry.example", OAUTH | changes)


def test_the_fleet_takes_oauths_options_and_keeps_the_secret_for_its_issuer():
    options = {f"schema.registry.{name}": value for name, value in OAUTH.items()}
    target = {"url": "kafka://b.example", "format": "avro", "schema_registry": "https://r.example", "options": options}
    text = yaml.safe_dump({"source": "postgresql://db.example/shop", "target": target})
    assert Policy().parse(text, Path("shop.yaml")).name == "shop"
    with pytest.raises(Forbidden):
        Policy().parse(text.replace(OAUTH[ISSUER], "file:///nowhere"), Path("shop.yaml"))
    shown = masked(text)
    assert "hunter22" not in shown
    assert "hunter22" in unmasked(shown, text)
    with pytest.raises(UsageError, match="only in its old place"):
        unmasked(shown.replace("login.example", "other.example"), text)


def test_a_transitive_mode_compares_with_every_version_but_keeps_what_is_registered(registry):
    with closing(Registry(registry.url, {})) as client:
        for schema in (record(n="int"), record(), record(n="string")):
            client.require_compatible("subject", schema)
            client.register("subject", schema)
        registry.transitive = True
        client.require_compatible("subject", record(n="string"))
        with pytest.raises(TableError, match="version 1: column n was int and is now string"):
            client.require_compatible("subject", record(n="string", m="int"))
    assert len(registry.subjects["subject"]) == 3
