"""Real Postgres and MinIO servers on loopback, started from the binaries on PATH."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psycopg


class MissingServerError(Exception):
    pass


def find_binary(name):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    ours = Path(__file__).parents[2] / ".tools" / "bin"
    path = os.pathsep.join([os.environ["PATH"], *map(str, debian), str(ours)])
    if (found := shutil.which(name, path=path)) is None:
        raise MissingServerError(f"{name} is not on PATH; scripts/install-servers installs it")
    return found


def on_store(settings):
    """Return the overrides that put a run on this store."""
    return [
        f"store.{key}={url}" for key, url in settings.model_dump().items() if "url" in key and url
    ]


# Shuffled by the system's generator, as tests seed the global one and run in several processes.
_PORTS = iter(random.SystemRandom().sample(range(20000, 32000), 12000))


def free_port():
    """A port below the ephemeral range, so that no connection takes it before its server binds."""
    for port in _PORTS:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


@contextmanager
def postgres():
    """Yield a function that makes an empty database and returns its URL. It has the `server`."""
    with (
        _new_cluster() as (password, options),
        _postgres_server("data", free_port(), password, options) as server,
    ):
        new_database = partial(_new_database, server.root)
        new_database.server = server
        yield new_database


@contextmanager
def replicated_postgres():
    """Yield a primary with a standby."""
    with _new_cluster() as (password, options), ExitStack() as stack:
        primary, standby = (
            _postgres_server(data, free_port(), password, options) for data in ("data", "other")
        )
        pair = Replicated(stack.enter_context(primary), standby, options)
        pair.copy_primary()
        stack.enter_context(standby)
        yield pair


class Replicated:
    def __init__(self, primary, standby, options):
        self.primary, self.standby, self._options = primary, standby, options
        self._root = f"{primary.root},{standby.root.rpartition('@')[2]}"

    def __call__(self):
        """Make an empty database, and return a URL that names both hosts."""
        url = _new_database(self.primary.root).replace(self.primary.root, self._root)
        self.catch_up()
        return url

    def catch_up(self):
        [(written,)] = _ask(self.primary.root, "SELECT pg_current_wal_lsn()")
        _wait_until(self.standby.root, f"pg_last_wal_replay_lsn() >= '{written}'")

    def cut_off_standby(self):
        """What the primary commits from now on is lost in a failover."""
        self.catch_up()
        _configure(self.standby.root, "primary_conninfo = ''")
        _wait_until(self.standby.root, "NOT EXISTS (SELECT FROM pg_stat_wal_receiver)")

    def demote(self):
        """Make the primary read-only, and leave its connections open, as a managed service may."""
        _configure(self.primary.root, "default_transaction_read_only = on")
        _wait_until(self.primary.root, "current_setting('transaction_read_only')::bool")

    def promote(self):
        assert _ask(self.standby.root, "SELECT pg_promote()") == [(True,)]
        self.primary, self.standby = self.standby, self.primary

    def rejoin(self):
        """Make the old primary, running or not, the standby of the new."""
        self.standby.stop(signal.SIGQUIT)
        shutil.rmtree(Path(self._options["cwd"], self.standby.data))
        self.copy_primary()
        self.standby.start()

    def copy_primary(self):
        copy = [find_binary("pg_basebackup"), "-d", self.primary.root, "-D", self.standby.data]
        flags = ["--write-recovery-conf", "--no-sync", "--checkpoint=fast", "--no-manifest"]
        subprocess.run([*copy, *flags], check=True, capture_output=True, **self._options)


@contextmanager
def _new_cluster():
    """Yield the password, and the options with which to run a program in its folder."""
    initdb, password = find_binary("initdb"), secrets.token_hex(8)
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        Path(folder, "password").write_text(password)
        options = {"cwd": folder}
        if os.geteuid() == 0:  # Postgres refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        setup = ["-U", "rollbook", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        subprocess.run(
            [initdb, "-D", "data", "--no-sync", "--no-locale", *setup],
            check=True,
            capture_output=True,
            **options,
        )
        yield password, options


def _postgres_server(data, port, password, options):
    root = f"postgresql://rollbook:{password}@127.0.0.1:{port}"
    command = [find_binary("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", ""]
    command += ["-c", "wal_keep_size=256MB"]  # for a standby that has fallen behind
    ready = partial(_ask, root, "SELECT 1")
    server = Server(command, ready, psycopg.OperationalError, signal.SIGINT, **options)
    server.root, server.data = root, data
    return server


def _new_database(root):
    name = f"test_{secrets.token_hex(6)}"
    _ask(root, f"CREATE DATABASE {name}")
    return f"{root}/{name}"


def _ask(root, statement):
    with psycopg.connect(f"{root}/postgres", autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def _configure(root, setting):
    _ask(root, f"ALTER SYSTEM SET {setting}")
    _ask(root, "SELECT pg_reload_conf()")


def _wait_until(root, condition):
    deadline = time.monotonic() + 60
    while _ask(root, f"SELECT {condition}") != [(True,)]:
        assert time.monotonic() < deadline, condition
        time.sleep(0.02)


@contextmanager
def minio():
    """Yield a function that returns the URL of a bucket that does not exist yet."""
    server, address, secret = find_binary("minio"), f"127.0.0.1:{free_port()}", secrets.token_hex(8)
    environment = os.environ | {
        "MINIO_ROOT_USER": "rollbook",
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def new_bucket():
        return f"minio://rollbook:{secret}@{address}/test-{secrets.token_hex(6)}"

    def ready():
        direct.open(f"http://{address}/minio/health/cluster", timeout=2).close()

    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        command = [server, "server", "--quiet", "--address", address, "-S", "certs", "data"]
        running = Server(command, ready, OSError, signal.SIGTERM, cwd=folder, env=environment)
        with running as new_bucket.server:
            yield new_bucket


class Server:
    """A process that can be stopped, and started again on the same data and port."""

    def __init__(self, command, ready, not_yet, stop_signal, **options):
        self._command, self._ready, self._not_yet = command, ready, not_yet
        self._stop_signal, self._options = stop_signal, options

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    def start(self):
        log = self._log
        self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + 120
        while True:
            try:
                return self._ready()
            except self._not_yet:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{self._command[0]} did not start: {log.read()}") from None
                time.sleep(0.1)

    def stop(self, how=None):
        self.process.send_signal(how or self._stop_signal)
        self.process.wait(60)
