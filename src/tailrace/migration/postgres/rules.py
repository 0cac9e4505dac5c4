"""The statements that build, rename and drop an index or a constraint."""

from tailrace.drivers.postgres.connection import quote
from tailrace.migration.postgres.catalog import Rule
from tailrace.migration.postgres.items import Item

LOCK_TIMEOUT = "500ms"
"""Cycles queue behind DDL that waits. This is also under the deadlock timeout, so the cycle is never the victim."""


def altering(rule: Rule) -> str:
    return f"ALTER {'DOMAIN' if rule.kind == 'd' else 'TABLE'} {quote(*rule.table)}"


def rule_creation(rule: Rule) -> str:
    if rule.kind == "i":
        # The catalog spells a partitioned table's index as if its partitions were to have none.
        return rule.index.replace(" ON ONLY ", " ON ", 1)
    return f"{altering(rule)} ADD CONSTRAINT {quote(rule.name)} {rule.definition}"


def rule_removal(rule: Rule) -> str:
    if rule.kind == "i":
        return f"DROP INDEX IF EXISTS {quote(rule.table.schema, rule.name)}"
    return f"{altering(rule)} DROP CONSTRAINT IF EXISTS {quote(rule.name)}"


def rule_renaming(rule: Rule, name: str) -> str:
    if rule.kind == "i":
        return f"ALTER INDEX {quote(rule.table.schema, rule.name)} RENAME TO {quote(name)}"
    return f"{altering(rule)} RENAME CONSTRAINT {quote(rule.name)} TO {quote(name)}"


def steps_beside_writes(item: Item, rule: Rule, has_index: bool) -> list[str] | None:
    """Returns statements that hold no lock against writes while they read the table, if it is read at all."""
    creation, *settings = item.statements
    if rule.kind in ("c", "f"):
        return [f"{creation} NOT VALID", *_patiently(f"{altering(rule)} VALIDATE CONSTRAINT {quote(rule.name)}")]
    if not rule.index or " ON ONLY " in rule.index:
        return None
    steps = []
    if not has_index:
        steps += _patiently(rule.index.replace(" INDEX ", " INDEX CONCURRENTLY ", 1))
    if rule.kind != "i":
        form = "PRIMARY KEY" if rule.kind == "p" else "UNIQUE"
        steps.append(f"{altering(rule)} ADD CONSTRAINT {quote(rule.name)} {form} USING INDEX {quote(rule.name)}")
    return steps + settings


def _patiently(statement: str) -> list[str]:
    """No write queues behind such a statement, so it may wait for other transactions however long they take."""
    return ["SET lock_timeout = 0", statement, f"SET lock_timeout = '{LOCK_TIMEOUT}'"]
