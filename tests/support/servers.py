"""Real Postgres and MinIO servers on loopback, started from the binaries on PATH."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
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


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def postgres():
    """Yield a function that makes an empty database and returns its URL. It has the `server`."""
    initdb, server = find_binary("initdb"), find_binary("postgres")
    port, password = free_port(), secrets.token_hex(8)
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
        root = f"postgresql://rollbook:{password}@127.0.0.1:{port}"

        def new_database():
            name = f"test_{secrets.token_hex(6)}"
            with psycopg.connect(f"{root}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"{root}/{name}"

        command = [server, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]

        def ready():
            psycopg.connect(f"{root}/postgres").close()

        running = Server(command, ready, psycopg.OperationalError, signal.SIGINT, **options)
        with running as new_database.server:
            yield new_database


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
