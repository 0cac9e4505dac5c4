"""The few calls that Tailrace makes to a Confluent Schema Registry."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import httpx

from tailrace.model.errors import TableError, TailraceError, Transient
from tailrace.targets.kafka.registry_login import Login

_ABSENT = (40401, 40402, 40403, 40408)
"""The codes for a subject, a version, a schema and a subject's own mode that the registry does not have."""


class _NoSuchCall(TailraceError):
    """The server does not know the path."""


class Registry:
    def __init__(self, url: str, options: Mapping[str, str]) -> None:
        self._url = url
        self._login = Login(url, options)

    @cached_property
    def _client(self) -> httpx.Client:
        return self._login.client()

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    def require_compatible(self, subject: str, schema: str) -> None:
        """Only reads. It refuses what `register` would refuse, under whichever mode the subject has."""
        try:
            objection = self._objection(subject, schema, "versions")
        except _NoSuchCall:
            # An older registry compares with one version at a time.
            objection = "" if self._conflict(subject, schema, self._is_transitive(subject)) else None
        # A schema that is registered already stays usable, even if the mode has since become stricter.
        if objection is not None and not self.has(subject, schema):
            raise self._incompatible(subject, schema, objection)

    def has(self, subject: str, schema: str) -> bool:
        return bool(self._call(f"subjects/{subject}", subject, schema))

    def register(self, subject: str, schema: str) -> int:
        id_ = _object(self._call(f"subjects/{subject}/versions", subject, schema)).get("id")
        if not isinstance(id_, int) or not 0 <= id_ < 2**31:
            raise TailraceError(f"The Schema Registry at {self._url} gave no id for {subject}.", "Check its URL.")
        return id_

    def _objection(self, subject: str, schema: str, against: str) -> str | None:
        """The registry's reason, which may be empty, or None if the schema is compatible."""
        verdict = _object(self._call(f"compatibility/subjects/{subject}/{against}?verbose=true", subject, schema))
        if verdict.get("is_compatible", True):
            return None
        return " ".join(map(str, verdict.get("messages", [])[:1]))

    def _is_transitive(self, subject: str) -> bool:
        mode = self._call(f"config/{subject}", subject) or self._call("config", subject)
        return str(_object(mode).get("compatibilityLevel")).endswith("_TRANSITIVE")

    def _conflict(self, subject: str, schema: str, transitive: bool) -> int | None:
        """The newest version that the schema is not compatible with. Only the latest counts, unless `transitive`."""
        versions: list[int] = self._call(f"subjects/{subject}/versions", subject) or []
        newest_first = sorted(versions, reverse=True)
        for version in newest_first if transitive else newest_first[:1]:
            if self._objection(subject, schema, f"versions/{version}") is not None:
                return version
        return None

    def _incompatible(self, subject: str, schema: str, detail: str) -> TableError:
        version = self._conflict(subject, schema, transitive=True) or "latest"
        registered = _object(self._call(f"subjects/{subject}/versions/{version}", subject))
        old = _columns(registered.get("schema", ""))
        new = _columns(schema)
        changes = [
            f"column {name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        what = "; ".join(changes) or detail[:500] or "it differs outside the table's columns"
        return TableError(
            f"The new schema of {subject} is not compatible with version {registered.get('version', version)}: {what}.",
            "Keep the old type with `cast`, write to a new topic with `as`, or relax the subject's compatibility.",
        )

    def _call(self, path: str, subject: str, schema: str | None = None) -> Any:
        """Returns the answer's JSON, or None if the registry does not have what is asked for."""
        where = f"The Schema Registry at {self._url}"
        try:
            reply = self._client.post(path, json={"schema": schema}) if schema else self._client.get(path)
        except (httpx.HTTPError, RuntimeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise TailraceError(f"{where}: {error}.", "Set the option schema.registry.ssl.ca.location.") from error
            raise Transient(f"{where} cannot be reached: {error}.", "Check `schema_registry`.") from error
        answer = _parsed(reply.text)
        if reply.is_success and isinstance(answer, dict | list):
            return answer
        failure = _object(answer)
        if failure.get("error_code") in _ABSENT:
            return None
        detail = str(failure.get("message", reply.reason_phrase))[:500].rstrip(".")
        if reply.status_code == httpx.codes.CONFLICT and path == f"subjects/{subject}/versions" and schema:
            raise self._incompatible(subject, schema, detail)
        message = f"{where} answered {reply.status_code} for {subject}: {detail}."
        if reply.is_server_error or reply.status_code in (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS):
            raise Transient(message)
        if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise TailraceError(message, self._login.fix_refusal)
        fix = "Check that `schema_registry` names a registry that accepts new schemas."
        if reply.status_code in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):
            raise _NoSuchCall(message, fix)
        raise TailraceError(message, fix)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _columns(schema: str) -> dict[str, str]:
    """The types of a key's fields, or of the row's in an envelope."""
    record = _object(_parsed(schema))
    for field in record.get("fields", ()):
        if record.get("name") == "Envelope" and field["name"] == "before":
            record = next((branch for branch in field["type"] if isinstance(branch, dict)), {})
    return {field["name"]: _spelled(field["type"]) for field in record.get("fields", ())}


def _spelled(type_: Any) -> str:
    if isinstance(type_, list):
        return " or ".join(_spelled(branch) for branch in type_ if branch != "null")
    if not isinstance(type_, dict):
        return str(type_).rpartition(".")[2]
    if "items" in type_:
        return f"an array of {_spelled(type_['items'])}"
    sizes = f"({type_.get('precision')},{type_['scale']})" if "scale" in type_ else ""
    return _spelled(type_.get("connect.name", type_["type"])) + sizes
