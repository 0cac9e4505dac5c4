"""Run by Alembic, on the connection that the catalog gives it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="tailrace_catalog_version")
context.run_migrations()
