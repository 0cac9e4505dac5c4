"""What the task file asks for one table on one target."""

from dataclasses import dataclass
from typing import NamedTuple

from tailrace.model.destination import Mode
from tailrace.model.names import split_name, unquote
from tailrace.model.schema import Table, TableName
from tailrace.model.settings import Protection, TableSettings, TargetSettings
from tailrace.shape.masks import Withholding, rule_for, strictest, withheld_by_entry


class CarriedRule(NamedTuple):
    """A rule that covered a column under a former name. The ids are those of its table and its own."""

    table: str
    column: int
    rule: Protection


@dataclass(frozen=True)
class Recipe:
    """A recipe holds all that a shape depends on besides the source's tables."""

    entry: TableSettings
    target: TargetSettings
    mode: Mode
    fills_missing: bool = True
    quarantines: bool = False
    protect: tuple[Protection, ...] = ()
    carried: tuple[CarriedRule, ...] = ()

    @property
    def key(self) -> tuple[object, ...]:
        """Recipes with equal keys give the same shapes. A key is cheaper to compare than a target's list of tables."""
        target = self.target
        naming = (target.schema_, target.cycle_column, target.origin_column)
        return (
            self.entry,
            self.mode,
            self.fills_missing,
            self.quarantines,
            self.protect,
            self.carried,
            naming,
            target.convert,
            target.net,
            target.on_conflict,
        )

    def rule(self, table: Table, column: str) -> Protection | None:
        rules = [rule_for(self.protect, table.name, column)]
        for carried in self.carried:
            if carried.table == table.id and any(c.id == carried.column and c.name == column for c in table.columns):
                rules.append(carried.rule)
        return strictest(rules)

    def withheld(self, table: Table) -> dict[str, Withholding]:
        """Returns the table's columns that would be held back, even if the recipe does not compile."""
        withheld = withheld_by_entry(self.entry, table)
        if not self.protect:
            return withheld
        for name in table.layout:
            rule = self.rule(table, name)
            if rule and withheld.get(name) != "drop":
                withheld[name] = rule.mask
        return withheld


def destination_name(table: TableName, entry: TableSettings, target: TargetSettings) -> TableName:
    schema = target.schema_ or table.schema
    if not entry.as_:
        return TableName(schema, table.name)
    parts = [schema, *map(unquote, split_name(entry.as_))]
    return TableName(*parts[-2:])
