"""A service principal on Databricks, through the connector's own provider of headers."""

import base64
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from databricks.sql.auth.authenticators import ExternalAuthProvider

from tailrace import task_connectors, taskfile
from tailrace.model.errors import TailraceError, Transient, UsageError
from tests.simulators.warehouses.vendors import Databricks
from tests.targets.warehouses.drivers import create_target

URL = "databricks://workspace.invalid/main?http_path=/sql/1.0/warehouses/1"


@pytest.fixture
def workspace(monkeypatch, tmp_path):
    def answer(transport, request):
        assert str(request.url) == "https://workspace.invalid/oidc/v1/token"
        assert request.read() == b"grant_type=client_credentials&scope=all-apis"
        if simulator.is_down:
            return httpx.Response(503, text="Service Unavailable")
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'etl:hunter2').decode()}":
            return httpx.Response(401, json={"error": "invalid_client"})
        simulator.tokens += 1
        return httpx.Response(200, json={"access_token": f"granted-{simulator.tokens}", "expires_in": 3600})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    with closing(Databricks(monkeypatch, tmp_path)) as simulator:
        simulator.tokens = 0
        simulator.is_down = False
        yield simulator


def sign_in(url=URL, **options):
    with closing(create_target({"url": url}, **options)) as target:
        target.peek()


def test_a_token_is_kept_and_is_renewed_before_it_expires(workspace, monkeypatch):
    sign_in(client_id="etl", client_secret="hunter2")
    assert "access_token" not in workspace.login
    provider = ExternalAuthProvider(workspace.login["credentials_provider"])
    now = time.time()
    for seconds, token in ((3000, "granted-1"), (3500, "granted-2")):
        monkeypatch.setattr("tailrace.drivers.oauth.time", SimpleNamespace(time=lambda s=seconds: now + s))
        headers = {}
        provider.add_headers(headers)
        assert headers == {"Authorization": f"Bearer {token}"}


def test_a_secret_in_a_file_is_read_again_for_each_token(workspace, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("outdated")
    target = f"{{url: '{URL}', client_id: etl, client_secret: '${{file:secret}}'}}"
    settings = taskfile.parse_task(f"source: sqlite:///a.db\ntarget: {target}\n", tmp_path / "shop.yaml")
    with closing(task_connectors.create_target(settings, "default")) as created:
        secret.write_text("hunter2")
        created.peek()
    assert workspace.tokens == 1


def test_a_refusal_is_explained_and_an_outage_is_retried(workspace):
    with pytest.raises(TailraceError, match="refused the client's id and secret") as caught:
        sign_in(client_id="etl", client_secret="hunter3")
    assert not isinstance(caught.value, Transient)
    workspace.is_down = True
    with pytest.raises(Transient, match="HTTP 503"):
        sign_in(client_id="etl", client_secret="hunter2")
    with pytest.raises(UsageError, match="both `client_id` and `client_secret`"):
        sign_in(client_id="etl")
    with pytest.raises(UsageError, match="a token as well"):
        sign_in(URL.replace("//", "//token:abc@"), client_id="etl", client_secret="hunter2")
