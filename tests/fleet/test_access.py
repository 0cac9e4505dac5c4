"""Tokens, roles, limits, secrets and the audit log, in a running server."""

import re

import httpx
import pytest

from tailrace.fleet import catalog_database
from tailrace.fleet.api.access import MAX_TRIES, Access, Caller, Role
from tailrace.model.errors import TailraceError
from tests.fleet.serving import TOKEN

ROLES = ["viewer", "operator", "admin"]
OPERATOR_MAY = {"start", "stop", "replay", "dismiss", "quarantined", "retry", "check", "verify", "reload", "exceptions"}
ADMIN_READS = ("tokens", "audit", "forms", "secret-patterns", "values")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def tokens(server):
    yield {role: server.call("POST", f"/tokens/{role}", params={"role": role})["token"] for role in ROLES}
    for role in ROLES:
        server.http.delete(f"/tokens/{role}")


def least_role(method, path):
    """As docs/guides/fleet.md has it, not as the routes declare it."""
    if path.rpartition("/")[2] in OPERATOR_MAY and "/drafts/" not in path:
        return "operator"
    if method == "get" and path.endswith("purge"):
        return "operator"
    return "viewer" if method == "get" and not path.endswith(ADMIN_READS) else "admin"


def test_every_route_needs_a_token_and_its_role(server, tokens):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as stranger:
        paths = stranger.get("/api/v1/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path != "/healthz"]
        assert len(routes) > 25
        for method, path in routes:
            url = re.sub(r"\{\w+\}", "1", path)
            assert stranger.request(method, url).status_code == 401, (method, path)
            for role in ROLES:
                refused = stranger.request(method, url, headers=bearer(tokens[role])).status_code in (401, 403)
                assert refused == (ROLES.index(role) < ROLES.index(least_role(method, path))), (role, method, path)


def test_tokens_are_stored_hashed_audited_and_can_be_revoked(server, tokens):
    stored = b"".join(path.read_bytes() for path in server.home.rglob("*") if path.is_file())
    assert not [token for token in (TOKEN, *tokens.values()) if token.encode() in stored]
    server.http.post("/tasks/shop/stop", headers=bearer(tokens["viewer"]))
    latest = server.call("GET", "/audit")[0]
    assert (latest["who"], latest["action"], latest["status"]) == ("viewer", "POST /api/v1/tasks/shop/stop", 403)
    server.call("DELETE", "/tokens/viewer")
    assert server.http.get("/tasks", headers=bearer(tokens["viewer"])).status_code == 401


@pytest.mark.parametrize(
    ("method", "path"), [("PUT", "/tasks/a%2Fb"), ("POST", "/tasks/a%2Fstop"), ("PUT", "/tasks/a/b")]
)
def test_a_name_with_a_slash_is_explained(server, method, path):
    assert "A name has only letters" in server.http.request(method, path).text


def test_wrong_tokens_lock_out_only_their_address(server):
    transport = httpx.HTTPTransport(local_address="127.0.0.9")
    with httpx.Client(base_url=server.url, transport=transport, trust_env=False, timeout=120) as guesser:
        tries = [*(f"guess-{number}" for number in range(MAX_TRIES + 1)), TOKEN]
        statuses = [guesser.get("/api/v1/tasks", headers=bearer(token)).status_code for token in tries]
    assert statuses == [401] * MAX_TRIES + [429, 429]
    assert server.http.get("/tasks").status_code == 200


@pytest.mark.parametrize(
    ("content", "kind", "status", "word"),
    [
        (b"#" * (1 << 20) + b"#", "yaml", 413, "1 MiB"),
        ([b"#" * (1 << 20), b"#"], "yaml", 413, "1 MiB"),
        (b"[" * 100_000, "json", 422, "JSON"),
        (b"- " * 5_000 + b"'***'", "yaml", 422, "nested"),
        (b'{"source": "a", "source": "b"}', "json", 422, "twice"),
        (
            b'{"source": "postgresql://db/a", "target": "postgresql://db/b", "tags": "\\ud800"}',
            "json",
            422,
            "surrogate",
        ),
        (b"source: \xe9", "yaml", 422, "UTF-8"),
        (b"source: postgresql://db/a\ntargte: postgresql://db/b", "yaml", 422, "shop.yaml, line 2"),
        (b"source: postgresql://db/${UNSHARED}\ntarget: postgresql://db/b", "yaml", 403, "env:UNSHARED"),
    ],
    ids=lambda value: "" if isinstance(value, bytes | list) else None,
)
def test_a_bad_task_is_refused_with_its_cause(server, content, kind, status, word):
    response = server.http.put("/tasks/shop", content=content, headers={"Content-Type": f"application/{kind}"})
    assert (response.status_code, word in response.text) == (status, True), response.text
    assert server.states() == {}


def test_a_long_url_or_an_odd_name_is_refused(server):
    assert "only letters" in server.http.put("/tasks/a$b", content="").json()["message"]
    assert server.http.get("/tasks", params={"tag": "x" * 17_000}).status_code == 414


def test_a_stored_token_that_the_server_starts_with_keeps_its_name():
    with catalog_database.opened(None) as kept:
        printed = Access(kept, "").issue("first", Role.ADMIN)
        access = Access(kept, printed)
        assert access.identify(printed, "here") == Caller("first", Role.ADMIN)
        with pytest.raises(TailraceError, match="already a token"):
            access.issue("first", Role.VIEWER)
        with pytest.raises(TailraceError, match="TAILRACE_TOKEN"):
            access.revoke("first")
        Access(kept, "another").revoke("first")
        assert Access(kept, "").identify(printed, "here") is None


def test_no_secret_is_returned_or_logged(server, nowhere):
    text = f"source: postgresql://a:written-in-full@{nowhere}/a\n"
    text += f"target: postgresql://b:${{SHOP_PASSWORD}}@{nowhere}/b\n"
    seen = [server.http.put("/tasks/shop", content=text).text]
    server.call("POST", "/tasks/shop/start")
    shown = server.wait_state("shop", "retrying")["text"]
    assert server.call("PUT", "/tasks/shop", content=shown + "tags: [eu]\n")["change"] == "changed"
    task_file = server.home / "fleet/tasks/shop/shop.yaml"
    server.wait_until(lambda: "tags" in task_file.read_text(), "the edit")
    assert "written-in-full" in task_file.read_text()
    paths = ["/tasks", "/tasks/shop", "/tasks/shop/log", "/tasks/shop/status", "/audit", f"{server.url}/metrics"]
    seen += [*(server.http.get(path).text for path in paths), server.http.post("/tasks/shop/check").text]
    assert not re.search("written-in-full|from-the-environment", "".join(seen) + server.command.log)
