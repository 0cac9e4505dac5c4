"""librdkafka's errors as Tailrace's kinds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException

from tailrace.model.errors import TailraceError, Transient

_LOGIN = (
    "Check `sasl.mechanism`, `sasl.username` and `sasl.password` in the target's `options`, "
    "or with `iam_region`, that the IAM policy allows kafka-cluster:Connect."
)
_SMALLER = "Raise the topic's max.message.bytes, or set a `batch.size` below it in the target's `options`."
_CREATE = "Create the topic yourself, with settings that the cluster accepts."
_LASTING = {
    "_AUTHENTICATION": _LOGIN,
    "SASL_AUTHENTICATION_FAILED": _LOGIN,
    "UNSUPPORTED_SASL_MECHANISM": _LOGIN,
    "INVALID_TRANSACTION_TIMEOUT": "Set a `transaction.timeout.ms` within the brokers' limit in `options`.",
    "MSG_SIZE_TOO_LARGE": _SMALLER,
    "RECORD_LIST_TOO_LARGE": _SMALLER,
    "INVALID_RECORD": "Check the topic's cleanup.policy, and any validation that the brokers do.",
    "INVALID_CONFIG": _CREATE,
    "INVALID_PARTITIONS": _CREATE,
    "POLICY_VIOLATION": _CREATE,
    "TOPIC_EXCEPTION": "Choose another name with `topic` or `as`. To Kafka, '.' and '_' in a name are the same.",
    "_UNSUPPORTED_FEATURE": "Tailrace needs brokers that have transactions.",
}
FENCING = ("_FENCED", "INVALID_PRODUCER_EPOCH", "PRODUCER_FENCED", "INVALID_TXN_STATE", "_FATAL")
"""These also follow a transaction that the broker timed out, so they do not prove a second writer."""
_SIGN_IN_CUT_SHORT = re.compile(r"transport failure|timed out|disconnect|failed to acquire", re.IGNORECASE)
"""The client reports as a failed sign-in a broker that went away during one, and a token that it could not renew."""


def translate(error: KafkaError, doing: str, permission: str = "the permission for that") -> TailraceError:
    """`permission` is the one that the request needs, since Kafka's refusals name none."""
    message = f"Cannot {doing}: {error.str().rstrip('.')}."
    if error.name().endswith("AUTHORIZATION_FAILED"):
        fix = f"Grant the task's user {permission}. docs/targets/kafka.md lists all that it needs."
        return TailraceError(message, fix)
    if error.name() == "INVALID_REPLICATION_FACTOR":
        # A cluster with ZooKeeper counts only the brokers that are up.
        return Transient(message, "Bring the brokers back, or set the target's `replicas` to no more than there are.")
    if "certificate verify failed" in message:
        return TailraceError(
            message, "Set `ssl.ca.location` in the target's `options`, and use the certificate's host name."
        )
    was_cut_short = error.name() == "_AUTHENTICATION" and _SIGN_IN_CUT_SHORT.search(error.str())
    if error.name() in _LASTING and not was_cut_short:
        return TailraceError(message, _LASTING[error.name()])
    return Transient(message, "Check that the brokers are up, and the URL and `security.protocol`.")


@contextmanager
def translating(doing: str, permission: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise translate(error.args[0], doing, permission) from error
