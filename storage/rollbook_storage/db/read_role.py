"""A Postgres role that can read the public views, and no table."""

import re

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.db.bulk import psycopg_connection
from rollbook_storage.db.connection import Database
from rollbook_storage.db.migrations import VERSION_TABLE

_NAME = re.compile("[a-z_][a-z0-9_]{0,62}")
_LONGEST_QUERY = "60s"
_REACHES_TABLES = sa.text(
    "SELECT has_table_privilege(:role, 'rb_runs', 'SELECT, INSERT, UPDATE, DELETE')"
)
_AS_WRITTEN = {"no_parameters": True}  # a % is no placeholder
_REFUSES_HASHES = "plaintext password"  # in what Neon answers, and only at the commit


def grant_reading(database: Database, role: str, password: str) -> list[str]:
    """Make the role, or bring its password and its views up to date. Return the views."""
    if database.is_embedded:
        raise ConfigError("SQLite has no roles. `rollbook sql` reads it and cannot change it.")
    if not _NAME.fullmatch(role):
        raise ConfigError(f"{role!r} is not a role's name: use up to 63 of a-z, 0-9 and _.")
    try:
        return _grant(database, role, password, hashed=True)
    except StoreError as error:
        if _REFUSES_HASHES not in str(error):
            raise
    return _grant(database, role, password, hashed=False)


def _grant(database: Database, role: str, password: str, *, hashed: bool) -> list[str]:
    with database.write() as db:
        views = our_views(db)
        exists = db.scalar(sa.text("SELECT 1 FROM pg_roles WHERE rolname = :role"), {"role": role})
        login = f'ROLE "{role}" LOGIN PASSWORD {_password_literal(db, role, password, hashed)}'
        if not exists:
            db.exec_driver_sql(f"CREATE {login}", execution_options=_AS_WRITTEN)
        if db.scalar(_REACHES_TABLES, {"role": role}):
            raise ConfigError(f"The role {role} can reach the private tables. Choose another name.")
        if exists:
            db.exec_driver_sql(f"ALTER {login}", execution_options=_AS_WRITTEN)
        quote = db.dialect.identifier_preparer.quote_identifier
        name, schema = db.execute(sa.text("SELECT current_database(), current_schema()")).one()
        for statement in (
            f'ALTER ROLE "{role}" SET default_transaction_read_only = on',
            f"ALTER ROLE \"{role}\" SET statement_timeout = '{_LONGEST_QUERY}'",
            f'GRANT CONNECT ON DATABASE {quote(name)} TO "{role}"',
            f'GRANT USAGE ON SCHEMA {quote(schema)} TO "{role}"',
            # `rollbook sql` checks the format's number before it reads anything.
            f'GRANT SELECT ON {", ".join(map(quote, [*views, VERSION_TABLE]))} TO "{role}"',
        ):
            db.exec_driver_sql(statement)
    return views


def our_views(db: Connection) -> list[str]:
    """The database may hold other programs' views. Each of ours reads the table of runs."""
    inspector = sa.inspect(db)
    views = sorted(inspector.get_view_names())
    return [view for view in views if "rb_runs" in inspector.get_view_definition(view)]


def _password_literal(db: Connection, role: str, password: str, hashed: bool) -> str:
    """Hashed here, the password reaches no server log."""
    from psycopg.pq import Escaping

    driver = psycopg_connection(db)
    secret = password.encode(errors="surrogateescape")
    if hashed:
        secret = driver.pgconn.encrypt_password(secret, role.encode(), b"scram-sha-256")
    return Escaping(driver.pgconn).escape_literal(secret).decode()
