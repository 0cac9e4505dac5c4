import pytest

from tailrace.model.errors import TableError
from tailrace.model.schema import TEXT, Column
from tailrace.shape.expressions import compile_expression


def test_a_column_cannot_be_named_by_its_number():
    """The number would count the columns that expressions read, not the table's."""
    with pytest.raises(TableError, match="by its number"):
        compile_expression("#1 || b", [Column("a", TEXT), Column("b", TEXT)], "derive")
