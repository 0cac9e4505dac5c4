from tailrace.cli.arguments import JsonOption
from tailrace.cli.output import say, say_json


def command(as_json: JsonOption = False) -> None:
    """List each source and target: its extra, method, guarantee, and what it was tested against."""
    from tailrace.model.connector import Role, find, schemes

    roles: tuple[Role, ...] = ("source", "target")
    facts = ("title", "extra", "method", "guarantee", "tested_against")
    found = [
        {"role": role, "scheme": scheme} | {fact: getattr(find(role, scheme), fact) for fact in facts}
        for role in roles
        for scheme in schemes(role)
    ]
    if as_json:
        return say_json(found)
    for entry in found:
        extra = f", extra [{entry['extra']}]" if entry["extra"] else ""
        say(f"{entry['title']} as a {entry['role']}: {entry['scheme']}://{extra}")
        say(*(f"  {fact.replace('_', ' ') + ':':<16}{entry[fact]}" for fact in facts[2:]), "")
