"""Reaching a Postgres server, and its successor after a failover.

A URL may name several hosts, and each new connection goes to the one that accepts writes. A demoted
primary may keep its connections open, so its first "read-only" error counts as a disconnect.

A promoted standby can lack the last commits, and then hands out their ids, fences and version
numbers again. A worker that remembers those could pass a check that it should fail. So a worker
notes the timeline of its first connection, and gets a LeaseLostError if a later one has another.
It exits, and its replacement starts from what the new primary really holds.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy.engine import Dialect, ExceptionContext

from rollbook_core.errors import LeaseLostError

if TYPE_CHECKING:
    import psycopg

_DEFAULTS = {
    "connect_timeout": "10",
    "client_encoding": "utf8",
    # A lost host is noticed within 30 s, whether we are waiting or sending.
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_SEVERAL_HOSTS = re.compile(
    r"(postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?+)([^@/?]*,[^@/?]*)([/?].*)?"
)
# Rollouts are compressed as they are stored, and the default method takes several times as long.
_COMPRESS_QUICKLY = """
SELECT set_config(name, 'lz4', false) FROM pg_settings
WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals)
"""
# A standby starts a new timeline when it is promoted.
_TIMELINE = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)"
_READ_ONLY = "25006"
_TRANSIENT_STATES = (
    "08",  # a connection was lost or refused
    "57P",  # the server is shutting down or starting
    "53300",  # it has too many connections
    "40001",  # a standby's replay cancelled the query
    "40P01",  # a deadlock's loser
    "25P03",  # the transaction was left idle for too long
    _READ_ONLY,  # the primary was demoted
)


class Server:
    """Whichever of a URL's hosts is the primary."""

    def __init__(self, url: sa.URL, needs_primary: Callable[[], bool]) -> None:
        """Unless it `needs_primary`, a read-only session will do where there is no other."""
        self._needs_primary = needs_primary
        self.ends_at_failover = False
        self.disconnects = 0  # how often it was lost, or found at another address
        self._address: tuple[str, int] | None = None
        self._timeline: str | None = None
        url = url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query))
        # No implicit transactions, which saves each of ours a round trip.
        self.engine = sa.create_engine(url, connect_args={"autocommit": True}, hide_parameters=True)
        sa.event.listen(self.engine, "do_connect", self._connect)
        sa.event.listen(self.engine, "handle_error", self._disconnect_if_demoted)

    def _connect(
        self, _dialect: Dialect, _record: object, arguments: list[str], options: dict[str, Any]
    ) -> "psycopg.Connection":
        import psycopg

        needs_primary, has_choice = self._needs_primary(), "," in options.get("host", "")
        preferred = options
        if needs_primary or has_choice:
            preferred = {"target_session_attrs": "read-write"} | options
        try:
            connection = psycopg.connect(*arguments, **preferred)
        except psycopg.OperationalError:
            if needs_primary or preferred == options:
                raise
            connection = psycopg.connect(*arguments, **options)
        try:
            connection.execute(_COMPRESS_QUICKLY)
            if self.ends_at_failover:
                self._check_timeline(connection)
        except BaseException:
            connection.close()
            raise
        before, self._address = self._address, (connection.info.hostaddr, connection.info.port)
        if before not in (None, self._address):
            self.disconnects += 1
        return connection

    def _check_timeline(self, connection: "psycopg.Connection") -> None:
        import psycopg

        try:
            [(timeline,)] = connection.execute(_TIMELINE)
        except psycopg.Error:
            if connection.broken:
                raise
            return  # as on Aurora, whose servers share their storage and so lose nothing
        self._timeline = self._timeline or timeline
        if timeline != self._timeline:
            raise LeaseLostError("The database has failed over, and may lack its last writes.")

    def _disconnect_if_demoted(self, context: ExceptionContext) -> None:
        if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
            context.is_disconnect = True
        if context.is_disconnect:
            self.disconnects += 1


def is_transient(error: BaseException) -> bool:
    """Whether a driver's error may go away if the call is made again."""
    state: str | None = getattr(error, "sqlstate", None)
    if state:
        return state.startswith(_TRANSIENT_STATES)
    # A failure to connect has no state, whatever its cause.
    refused = "authentication failed" in str(error) or "does not exist" in str(error)
    return type(error).__name__ in ("OperationalError", "ConnectionTimeout") and not refused


def make_url(url: str) -> sa.URL:
    """Like SQLAlchemy's, but it also takes libpq's `HOST:PORT,HOST:PORT`."""
    if not (match := _SEVERAL_HOSTS.fullmatch(url)):
        return sa.make_url(url)
    before, listed, after = match.groups("")
    places = [sa.make_url(f"postgresql://{each}") for each in listed.split(",")]
    hosts = ",".join(unquote(place.host or "") for place in places)
    ports = ",".join(str(place.port or "") for place in places)
    return sa.make_url(before + after).update_query_dict({"host": hosts, "port": ports})
