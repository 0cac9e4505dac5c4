"""A simulator of Confluent's Schema Registry. Apache's Avro library judges compatibility, BACKWARD as by default."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import avro.errors
import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from tests.servers.process import LOOPBACK


class RegistrySimulator(ThreadingHTTPServer):
    """With `login`, requests need that user:password. The next `outages` requests fail."""

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Handler)
        self.url = f"http://{LOOPBACK}:{self.server_address[1]}"
        self.schemas, self.subjects = [], {}
        self.login, self.outages = None, 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, schema):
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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        with server.lock:
            if server.outages:
                server.outages -= 1
                status, reply = 503, {"error_code": 50003, "message": "Error while forwarding the request"}
            elif server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
                status, reply = 401, {"error_code": 401, "message": "Unauthorized"}
            else:
                status, reply = server.answer(urlsplit(self.path).path, json.loads(body)["schema"] if body else None)
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
