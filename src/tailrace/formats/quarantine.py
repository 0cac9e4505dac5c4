"""A quarantined row as a JSON object, for targets without tables. Its names are those of `tailrace_exceptions`."""

import json
from datetime import UTC, datetime

from tailrace.model.checkpoint import FORMAT_VERSION, Quarantined, Rejection, require_readable

_NAMES = {"table_name": "table", "row_key": "key", "column_name": "column", "reason": "reason", "row_data": "row"}


def exception_json(task: str, cycle_id: int, rejection: Rejection, **more: object) -> str:
    origin = {"task": task, "cycle_id": cycle_id, "recorded_at": datetime.now(UTC).isoformat()}
    facts = {name: getattr(rejection, field) for name, field in _NAMES.items()}
    return json.dumps({"format_version": FORMAT_VERSION, **origin, **facts, **more}, ensure_ascii=False)


def read_exception(text: bytes) -> Quarantined | None:
    """None if it is something that another program put there."""
    try:
        facts = json.loads(text)
        require_readable(facts["format_version"])
        return Quarantined(facts["cycle_id"], Rejection(**{field: facts[name] for name, field in _NAMES.items()}))
    except (ValueError, LookupError, TypeError):
        return None
