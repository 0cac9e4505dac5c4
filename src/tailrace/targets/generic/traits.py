"""What a SQLAlchemy session asks of its dialect. The defaults suit an engine of which nothing is known."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from tailrace.model.schema import TableName
from tailrace.targets.sql.dbapi.dialect import DbapiDialect
from tailrace.targets.sql.dialect import Session


class EngineTraits(DbapiDialect):
    temporary = ""
    """These words, between DROP and a name, drop only a temporary table. Without them, stages are ordinary tables."""
    rebuilds = False
    """Tables are built again to alter them, so their columns' defaults have to be read."""
    stage_prefix: str
    """The names of the task's stages start with this, where they are ordinary tables."""
    own_stage_prefix: str
    """The names of this process's stages start with this longer prefix."""

    @abstractmethod
    def errors(self) -> AbstractContextManager[None]:
        """Raises the driver's errors as Tailrace's."""

    def declared(self, type_: sa.types.TypeEngine[Any], dialect: sa.Dialect) -> str:
        """Spells a type that was read from the catalog."""
        return type_.compile(dialect)

    def is_loose(self, declared: str) -> bool:
        """Says whether `=` on such text is known to hold between different texts, and `identical` to do better."""
        return False

    def is_active(self, session: Session, name: TableName) -> bool | None:
        """Says whether a write would set off triggers or foreign keys. With None, only foreign keys are looked for."""
        return None
