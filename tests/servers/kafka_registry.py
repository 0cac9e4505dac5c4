"""A simulator of Confluent's Schema Registry. Apache's Avro library judges compatibility, BACKWARD as by default."""

import base64
import json
import re
from urllib.parse import unquote

import avro.errors
import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from tests.servers.json_api import JsonApi


class RegistrySimulator(JsonApi):
    """With `login`, requests need that user:password. The next `outages` requests fail."""

    media_type = "application/vnd.schemaregistry.v1+json"

    def __init__(self):
        super().__init__()
        self.schemas, self.subjects = [], {}
        self.login, self.outages = None, 0

    def answer(self, url, authorization, body):
        if self.outages:
            self.outages -= 1
            return 503, {"error_code": 50003, "message": "Error while forwarding the request"}
        if self.login and authorization != f"Basic {base64.b64encode(self.login).decode()}":
            return 401, {"error_code": 401, "message": "Unauthorized"}
        path, schema = url.path, json.loads(body)["schema"] if body else None
        if match := re.fullmatch(r"/schemas/ids/(\d+)", path):
            return 200, {"schema": json.dumps(self.schemas[int(match[1]) - 1])}
        if not (match := re.fullmatch(r"(/compatibility)?/subjects/([^/]+)/versions(/latest)?", path)):
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        subject = unquote(match[2])
        ids = self.subjects.get(subject, [])
        latest = ids and json.dumps(self.schemas[ids[-1] - 1])
        if match[3] and not ids:
            return 404, {"error_code": 40401, "message": f"Subject '{subject}' not found."}
        if schema is None:
            return 200, {"subject": subject, "version": len(ids), "id": ids[-1], "schema": latest}
        try:
            reader = avro.schema.parse(schema)
        except avro.errors.AvroException as error:
            return 422, {"error_code": 42201, "message": f"Invalid schema: {error}"}
        verdict = latest and ReaderWriterCompatibilityChecker().get_compatibility(reader, avro.schema.parse(latest))
        compatible = not verdict or verdict.compatibility is SchemaCompatibilityType.compatible
        if match[1]:
            return 200, {"is_compatible": compatible}
        parsed = json.loads(schema)
        id_ = (self.schemas.index(parsed) if parsed in self.schemas else len(self.schemas)) + 1
        if id_ not in ids:
            if not compatible:
                return 409, {"error_code": 409, "message": "The schema is incompatible with an earlier schema"}
            self.schemas[id_ - 1 : id_] = [parsed]
            self.subjects[subject] = [*ids, id_]
        return 200, {"id": id_}
