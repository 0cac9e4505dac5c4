import pytest
import yaml

from tailrace.fleet.masking import masked, place, unmasked
from tailrace.model.errors import UsageError

TASK = """\
# was postgresql://repl:HIDDEN0@old/shop
source: &db postgresql://repl:HIDDEN1@db1/shop?sslpassword=HIDDEN2   # the primary
targets:
  token:
    url: 'postgresql://etl:${ETL_PASSWORD}@db2/shop'
    # password: HIDDEN3
    private_key: |
      HIDDEN4
      HIDDEN5
    options: {sasl.password: HIDDEN6, client.id: é}
    after_cycle:
      - {webhook: "https://hooks.example/HIDDEN7", secret: HIDDEN8}
  again: *db
tables:
  - {name: users, key: [id], derive: {password: "'***'", token: md5(token)}}
alerts: [{when: stopped, notify: ["slack://HIDDEN9/b/c", "${PAGER}"]}]
"""


@pytest.mark.parametrize("text", [TASK, TASK.replace("\n", "\r\n")])
def test_secrets_are_hidden_and_come_back_unchanged(text):
    shown = masked(text)
    assert "HIDDEN" not in shown
    for kept in ("# the primary", "${ETL_PASSWORD}", "${PAGER}", "md5(token)", "key: [id]", "@db2/shop"):
        assert kept in shown
    edited = shown.replace("name: users", "name: people")
    assert yaml.safe_load(unmasked(edited, text)) == yaml.safe_load(text.replace("name: users", "name: people"))


@pytest.mark.parametrize(("old", "new"), [("@db1/", "@elsewhere/"), ("@db2/", "@elsewhere/"), ("  token:", "  t:")])
def test_a_stored_secret_cannot_be_sent_elsewhere(old, new):
    with pytest.raises(UsageError, match="Write the secret again"):
        unmasked(masked(TASK).replace(old, new), TASK)


def test_a_new_task_cannot_be_given_a_mask_for_a_password():
    with pytest.raises(UsageError, match="Write the secret again"):
        unmasked(masked(TASK), "")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://db:5432/shop?password=HIDDEN@HIDDEN",
        "postgresql://db:5432/shop?user=me@corp&password=HIDDEN",
        "postgresql://me:HIDDEN@HIDDEN?HIDDEN/HIDDEN@db:5432/shop?sslmode=require",
        "postgresql://db:5432/shop?odbc_connect=PWD%3DHIDDEN",
        "postgresql://db:5432/shop;AccountKey=HIDDEN",
    ],
)
def test_a_secret_is_hidden_wherever_a_url_has_it(url):
    shown = masked(f"source: {url}\n")
    assert "HIDDEN" not in shown and "db:5432/shop" in shown
    assert yaml.safe_load(unmasked(shown, f"source: {url}\n")) == {"source": url}
    assert place(url) == "postgresql://db:5432/shop"


LATE, DEAD = "- {when: lag > 5m, notify: slack://a/b/c}\n", "- {when: stopped, notify: pagerduty://d@e}\n"


@pytest.mark.parametrize("kept", [[2], [2, 1], [1]])
def test_an_entry_that_moves_does_not_get_anothers_secret(kept):
    stored = f"alerts:\n{LATE}{DEAD}"
    lines = masked(stored).splitlines(keepends=True)
    with pytest.raises(UsageError, match="Write the secret again"):
        unmasked("".join(lines[index] for index in [0, *kept]), stored)


def test_a_lone_entry_can_be_edited_and_joined_by_another():
    stored = f"alerts:\n{LATE}"
    edited = unmasked(masked(stored).replace("5m", "1h") + DEAD, stored)
    assert yaml.safe_load(edited) == yaml.safe_load(stored.replace("5m", "1h") + DEAD)


FROM = "postgresql://repl:HIDDEN1@db1/shop"
TO = "postgresql://etl:HIDDEN2@db2/shop"
BUCKET = {"url": "s3://lake/shop", "secret_key": "HIDDEN3", "endpoint": "https://store"}
RULE = {"columns": ["ssn"], "mask": "hash", "secret": "HIDDEN4"}


def sent_back(stored, edited):
    return yaml.safe_load(unmasked(masked(yaml.safe_dump(edited)), yaml.safe_dump(stored)))


@pytest.mark.parametrize(
    ("stored", "edited"),
    [
        ({"source": FROM}, {"source": {"url": FROM, "prepare": "auto"}}),
        ({"source": {"url": FROM, "prepare": "auto"}}, {"source": FROM}),
        ({"source": FROM}, {"source": {"url": FROM, "read_backlog_over": "1GB"}}),
        ({"target": TO}, {"target": {"url": TO, "window": "1m", "mode": "changes", "net": True}}),
        ({"target": TO}, {"targets": {"default": TO, "lake": "s3://lake/shop"}}),
        ({"targets": {"a": TO}}, {"targets": {"a": {"url": TO, "copy_schema": True}}}),
        ({"target": BUCKET}, {"target": BUCKET | {"format": "json", "escape_formulas": True}}),
        ({"protect": [RULE]}, {"protect": [RULE | {"columns": ["ssn", "pan"]}]}),
    ],
)
def test_a_secret_is_kept_beside_keys_that_cannot_send_it_elsewhere(stored, edited):
    assert sent_back(stored, edited) == edited


@pytest.mark.parametrize(
    "edited",
    [
        {"target": BUCKET | {"endpoint": "https://elsewhere"}},
        {"target": BUCKET | {"catalog": {"uri": "https://elsewhere"}}},
        {"targets": {"other": BUCKET}},
    ],
)
def test_a_secret_is_not_kept_beside_another_address(edited):
    with pytest.raises(UsageError, match="Write the secret again"):
        sent_back({"target": BUCKET}, edited)


@pytest.mark.parametrize("key", ["api_key_2", "passphrase_old", "account_keys", "sasl.oauthbearer.config", "x_sig"])
def test_what_messages_hide_is_masked_too(key):
    text = f"source: sqlite:///a.db\ntarget:\n  url: kafka://broker?{key}=hunter2\n  options:\n    {key}: hunter2\n"
    assert "hunter2" not in masked(text)
    assert "hunter2" in unmasked(masked(text), text)
