"""A simulator of an Iceberg REST catalog. pyiceberg applies the updates; the refusals are those of Apache's Java."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote
from zlib import crc32

from pyiceberg.catalog.rest import CreateTableRequest
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import CommitTableRequest
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.update import AddSchemaUpdate, RemoveSnapshotsUpdate, update_table_metadata

from tests.servers.json_api import JsonApi

CLIENT, SECRET, WAREHOUSE, _TOKEN = "tailrace", "open-sesame", "bronze", "a-token"


class Refusal(Exception):
    """A status and a message."""


class RestCatalogSimulator(JsonApi):
    """For tables on local disk. The next `lost_replies` commits succeed and answer 504. `hidden` hides all tables."""

    def __init__(self):
        super().__init__()
        self.namespaces, self.tables = set(), {}
        self.lost_replies, self.hidden = 0, False

    def properties(self):
        login = {"credential": f"{CLIENT}:{SECRET}", "oauth2-server-uri": f"{self.url}/tokens"}
        return {"type": "rest", "uri": self.url, **login}

    def answer(self, url, authorization, body):
        try:
            return self._route(url, authorization, body)
        except Refusal as refusal:
            status, message = refusal.args
            return status, {"error": {"message": message, "type": "RESTException", "code": status}}

    def _route(self, url, authorization, body):
        if url.path == "/tokens":
            if parse_qs(body.decode()).get("client_secret") != [SECRET]:
                return 401, {"error": "invalid_client"}
            return 200, {"access_token": _TOKEN, "token_type": "bearer"}
        if authorization != f"Bearer {_TOKEN}":
            raise Refusal(401, "Not authorized")
        if url.path == "/v1/config":
            if (asked := parse_qs(url.query).get("warehouse", [WAREHOUSE])) != [WAREHOUSE]:
                raise Refusal(404, f"Unable to find warehouse {asked[0]}")
            return 200, {"defaults": {}, "overrides": {"prefix": WAREHOUSE}}
        if not (match := re.fullmatch(f"/v1/{WAREHOUSE}/namespaces(?:/([^/]+)/tables(?:/([^/]+))?)?", url.path)):
            raise Refusal(400, f"No route for {url.path}")
        if not match[1]:
            return 200, self._create_namespace(json.loads(body))
        if (namespace := unquote(match[1])) not in self.namespaces:
            raise Refusal(404, "Namespace does not exist")
        if not match[2]:
            name = self._create_table(namespace, CreateTableRequest.model_validate_json(body))
        elif (name := (namespace, unquote(match[2]))) not in self.tables or self.hidden:
            raise Refusal(404, "Table does not exist")
        elif body:
            self._commit(name, CommitTableRequest.model_validate_json(body))
        text = self.tables[name].model_dump_json()
        path = Path(
            self.tables[name].location.removeprefix("file://"), "metadata", f"{crc32(text.encode())}-0.metadata.json"
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return 200, {"metadata-location": f"file://{path}", "metadata": json.loads(text)}

    def _create_namespace(self, request):
        if (namespace := "\x1f".join(request["namespace"])) in self.namespaces:
            raise Refusal(409, "Namespace already exists")
        self.namespaces.add(namespace)
        return request

    def _create_table(self, namespace, request):
        if (name := (namespace, request.name)) in self.tables:
            raise Refusal(409, "Table already exists")
        layout = request.table_schema, request.partition_spec, request.write_order
        self.tables[name] = new_table_metadata(*layout, request.location, request.properties)
        return name

    def _commit(self, name, request):
        metadata = self.tables[name]
        try:
            for requirement in request.requirements:
                requirement.validate(metadata)
        except CommitFailedException as error:
            raise Refusal(409, str(error)) from error
        for update in request.updates:
            if isinstance(update, AddSchemaUpdate) and update.schema_ in metadata.schemas:
                raise Refusal(400, "Cannot set last added schema: no schema has been added")
            if isinstance(update, RemoveSnapshotsUpdate) and len(update.snapshot_ids) != 1:
                raise Refusal(400, "Invalid set of snapshot ids to remove")
        self.tables[name] = update_table_metadata(metadata, request.updates)
        if self.lost_replies:
            self.lost_replies -= 1
            raise Refusal(504, "Gateway timeout")
