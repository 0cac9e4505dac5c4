"""Mistakes in a task file, and a registry that refuses, with no broker."""

import time
from contextlib import closing
from pathlib import Path

import pytest

from tailrace.model.errors import TailraceError, Transient, UsageError
from tailrace.model.secrets import redact
from tailrace.targets.kafka.registry import Registry
from tailrace.task_connectors import create_target
from tailrace.taskfile import parse_task
from tests.servers.process import LOOPBACK, free_port


def target(keys, url=None):
    url = url or f"kafka://{LOOPBACK}:{free_port()}"
    text = f"source: sqlite:///unused\ntarget: {{url: '{url}', {keys}}}"
    return closing(create_target(parse_task(text, Path("shop.yaml")), "default"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("format: avro", "needs `schema_registry`"),
        ("schema_registry: 'http://unused'", "is for `format: avro`"),
        ("topic: '{tabel}'", "{table}"),
        ("topic: 'a b'", "letters"),
        ("options: {acks: 1}", "sets acks itself"),
        ("options: {no.such.setting: 1}", "no.such.setting"),
        ("iam_region: Ireland", "iam_region"),
        ("iam_region: eu-west-1, options: {security.protocol: SASL_PLAINTEXT}", "remove security.protocol"),
        ("options: {error_cb: print}", "error_cb"),
        ("options: {transaction.timeout.ms: soon}", "whole number"),
        ("format: avro, schema_registry: registry", "http://"),
        ("format: avro, schema_registry: 'http://unused', options: {schema.registry.user: x}", "basic.auth.user.info"),
    ],
)
def test_mistakes_are_named(keys, words):
    with pytest.raises(UsageError) as caught, target(keys) as made:
        made.check([])
    assert words in str(caught.value)


@pytest.mark.parametrize("url", ["kafka://", "kafka://localhost/topic", "kafka://user:hunter22@localhost:9092"])
def test_a_url_holds_only_brokers(url):
    with pytest.raises(UsageError, match="HOST:PORT") as caught, target("", url):
        pass
    assert "hunter22" not in str(caught.value)


@pytest.mark.usefixtures("no_aws_credentials")
def test_missing_aws_credentials_stop_a_start_but_are_waited_for_later(monkeypatch):
    with target("iam_region: eu-west-1") as made:
        with pytest.raises(TailraceError, match="found no credentials") as caught:
            made.check([])
        assert type(caught.value) is TailraceError
        with monkeypatch.context() as for_a_while:
            for_a_while.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
            for_a_while.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
            _, expiry = made._settings.admin()["oauth_cb"](None)
        assert 0 < expiry - time.time() <= 900
        with pytest.raises(Transient, match="found no credentials"):
            made.check([])


def test_an_unreachable_broker_is_transient_and_secret_options_are_concealed():
    with (
        target("options: {sasl.oauthbearer.config: principal=hush}") as made,
        pytest.raises(Transient, match="refused"),
    ):
        made.peek()
    assert redact("principal=hush") == "***"


def test_the_registrys_refusals_are_told_apart(registry):
    registry.login = b"user:sesame"
    with closing(Registry(registry.url, {})) as anonymous, pytest.raises(TailraceError, match="401") as caught:
        anonymous.register("subject", '"int"')
    assert type(caught.value) is TailraceError
    in_url = Registry(registry.url.replace("//", "//user:sesame@"), {})
    with closing(in_url), closing(Registry(registry.url, {"basic.auth.user.info": "user:sesame"})) as in_options:
        assert in_url.register("subject", '"int"') == in_options.register("subject", '"int"')
        registry.outages = 1
        with pytest.raises(Transient) as caught:
            in_url.register("subject", '"int"')
    assert "sesame" not in str(caught.value)
