from tailrace.cli.arguments import JsonOption
from tailrace.cli.output import say, say_json


def command(as_json: JsonOption = False) -> None:
    """List the sources and targets. Each has its extra, method, guarantee, and what it was tested against."""
    from tailrace.model.connector import described

    found = described()
    if as_json:
        return say_json(found)
    for entry in found:
        extra = f", extra [{entry['extra']}]" if entry["extra"] else ""
        say(f"{entry['title']} as a {entry['role']}: {entry['scheme']}://{extra}")
        for fact in ("method", "guarantee", "tested_against"):
            label = fact.replace("_", " ") + ":"
            say(f"  {label:<16}{entry[fact]}")
        say("")
