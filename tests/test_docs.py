import json
import re
from pathlib import Path

from tailrace.model.settings import TaskSettings

ROOT = Path(__file__).parents[1]
SCHEMA = ROOT / "docs" / "task.schema.json"


def schema():
    return TaskSettings.model_json_schema() | {"title": "A Tailrace task file"}


def test_published_schema_has_every_key():
    def keys(document):
        sections = {"": document, **document["$defs"]}
        return {(name, key) for name, section in sections.items() for key in section.get("properties", ())}

    assert keys(json.loads(SCHEMA.read_text())) == keys(schema())


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)#\s]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


if __name__ == "__main__":
    SCHEMA.write_text(json.dumps(schema(), indent=1) + "\n")
