"""A Postgres role that can read the public views, and no table."""

import re

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import ConfigError
from rollbook_storage.database import Database
from rollbook_storage.migrations import VERSION_TABLE

_NAME = re.compile("[a-z_][a-z0-9_]{0,62}")
_LONGEST_QUERY = "60s"


def grant_reading(database: Database, role: str, password: str) -> list[str]:
    """Make the role, or bring its password and its views up to date. Return the views."""
    if database.is_embedded:
        raise ConfigError("SQLite has no roles. `rollbook sql` reads it and cannot change it.")
    if not _NAME.fullmatch(role):
        raise ConfigError(f"{role!r} is not a role's name: use up to 63 of a-z, 0-9 and _.")
    with database.write() as db:
        views = sorted(sa.inspect(db).get_view_names())
        views = [name for name in views if _is_ours(db, name)]
        if not db.scalar(sa.text("SELECT 1 FROM pg_roles WHERE rolname = :role"), {"role": role}):
            db.exec_driver_sql(f'CREATE ROLE "{role}"')
        if db.scalar(sa.text("SELECT has_table_privilege(:role, 'rb_runs', :any)"), _any(role)):
            raise ConfigError(f"The role {role} can reach the private tables. Choose another name.")
        quote = db.dialect.identifier_preparer.quote_identifier
        name, schema = db.execute(sa.text("SELECT current_database(), current_schema()")).one()
        for statement in (
            f"ALTER ROLE \"{role}\" LOGIN PASSWORD '{_verifier(db, role, password)}'",
            f'ALTER ROLE "{role}" SET default_transaction_read_only = on',
            f"ALTER ROLE \"{role}\" SET statement_timeout = '{_LONGEST_QUERY}'",
            f'GRANT CONNECT ON DATABASE {quote(name)} TO "{role}"',
            f'GRANT USAGE ON SCHEMA {quote(schema)} TO "{role}"',
            # `rollbook sql` checks the format's number before it reads anything.
            f'GRANT SELECT ON {", ".join(map(quote, [*views, VERSION_TABLE]))} TO "{role}"',
        ):
            db.exec_driver_sql(statement)
    return views


def _any(role: str) -> dict[str, str]:
    return {"role": role, "any": "SELECT, INSERT, UPDATE, DELETE"}


def _is_ours(db: Connection, view: str) -> bool:
    """The database may hold other programs' views. Each of ours reads the table of runs."""
    return "rb_runs" in sa.inspect(db).get_view_definition(view)


def _verifier(db: Connection, role: str, password: str) -> str:
    """Hash the password here, so that it reaches no server log."""
    driver = db.connection.driver_connection
    assert driver is not None
    secret = password.encode(errors="surrogateescape")
    return str(driver.pgconn.encrypt_password(secret, role.encode(), b"scram-sha-256").decode())
