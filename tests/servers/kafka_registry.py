"""Simulators of Confluent's Schema Registry, in which Apache's Avro library judges, and of an OAuth token issuer."""

import base64
import json
import re
from urllib.parse import parse_qs, unquote

import avro.errors
import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from tests.servers.json_api import JsonApi

_SUBJECT_PATH = re.compile(r"(?P<asks>/compatibility)?/subjects/(?P<subject>[^/]+)(?P<all>/versions(/(?P<one>\w+))?)?")


def _basic(login):
    return f"Basic {base64.b64encode(login).decode()}"


def _error(code, message):
    return int(str(code)[:3]), {"error_code": code, "message": message}


class IssuerSimulator(JsonApi):
    """Gives a token for the client:secret in `login`. A registry accepts those in `valid`."""

    def __init__(self, login):
        super().__init__()
        self.login = login
        self.forms = []
        self.valid = set()
        self.outages = 0

    def answer(self, url, authorization, body):
        if self.outages:
            self.outages -= 1
            return 503, {}
        if authorization != _basic(self.login):
            return 401, {"error": "invalid_client"}
        self.forms.append(parse_qs(body.decode()))
        token = f"granted-{len(self.forms)}"
        self.valid.add(token)
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600}


class RegistrySimulator(JsonApi):
    """Requests need the user:password in `login`, or a token of `issuer`, if set. The next `outages` requests fail.

    The mode is BACKWARD, or BACKWARD_TRANSITIVE if `transitive` is set.
    """

    media_type = "application/vnd.schemaregistry.v1+json"

    def __init__(self):
        super().__init__()
        self.schemas = []
        self.subjects = {}
        self.login = None
        self.issuer = None
        self.outages = 0
        self.transitive = False

    def answer(self, url, authorization, body):
        if self.outages:
            self.outages -= 1
            return _error(50303, "Error while forwarding the request")
        if self.login and authorization != _basic(self.login):
            return _error(401, "Unauthorized")
        if self.issuer and str(authorization).removeprefix("Bearer ") not in self.issuer.valid:
            return _error(401, f"Unauthorized: {authorization}")
        if match := re.fullmatch(r"/schemas/ids/(\d+)", url.path):
            return 200, {"schema": self._text(int(match[1]))}
        if not (match := _SUBJECT_PATH.fullmatch(url.path)):
            return _error(404, "HTTP 404 Not Found")
        try:
            return self._about_subject(match, json.loads(body)["schema"] if body else None)
        except avro.errors.AvroException as error:
            return _error(42201, f"Invalid schema: {error}")

    def _about_subject(self, path, schema):
        subject = unquote(path["subject"])
        ids = self.subjects.get(subject, [])
        if schema and path["all"] and not path["one"]:
            compatible = self._reads(schema, ids if self.transitive else ids[-1:])
            return (200, {"is_compatible": compatible}) if path["asks"] else self._register(subject, schema, compatible)
        if not ids:
            return _error(40401, f"Subject '{subject}' not found.")
        if not path["all"]:
            id_ = self._id_of(schema)
            return (200, self._version(subject, ids.index(id_) + 1)) if id_ in ids else _error(40403, "No such schema")
        if not path["one"]:
            return 200, list(range(1, len(ids) + 1))
        found = self._version(subject, len(ids) if path["one"] == "latest" else int(path["one"]))
        return 200, {"is_compatible": self._reads(schema, [found["id"]])} if path["asks"] else found

    def _register(self, subject, schema, compatible):
        ids = self.subjects.get(subject, [])
        id_ = self._id_of(schema)
        if id_ not in ids:
            if not compatible:
                return _error(409, "The schema is incompatible with an earlier schema")
            self.schemas[id_ - 1 : id_] = [json.loads(schema)]
            self.subjects[subject] = [*ids, id_]
        return 200, {"id": id_}

    def _version(self, subject, number):
        id_ = self.subjects[subject][number - 1]
        return {"subject": subject, "version": number, "id": id_, "schema": self._text(id_)}

    def _id_of(self, schema):
        """The next free one, if the schema is new."""
        parsed = json.loads(schema)
        return (self.schemas.index(parsed) if parsed in self.schemas else len(self.schemas)) + 1

    def _text(self, id_):
        return json.dumps(self.schemas[id_ - 1])

    def _reads(self, schema, ids):
        reader = avro.schema.parse(schema)
        writers = [avro.schema.parse(self._text(id_)) for id_ in ids]
        verdicts = [ReaderWriterCompatibilityChecker().get_compatibility(reader, writer) for writer in writers]
        return all(verdict.compatibility is SchemaCompatibilityType.compatible for verdict in verdicts)
