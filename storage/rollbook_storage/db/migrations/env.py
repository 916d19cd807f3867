"""Run by Alembic, inside the transaction that `upgrade` was given."""

from alembic import context

from rollbook_storage.db.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
