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
    """Yield a function that makes an empty database and returns its URL."""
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
        with _serving(command, new_database, psycopg.OperationalError, signal.SIGINT, **options):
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

    def ready():
        direct.open(f"http://{address}/minio/health/cluster", timeout=2).close()

    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        command = [server, "server", "--quiet", "--address", address, "-S", "certs", "data"]
        with _serving(command, ready, OSError, signal.SIGTERM, cwd=folder, env=environment):
            yield lambda: f"minio://rollbook:{secret}@{address}/test-{secrets.token_hex(6)}"


@contextmanager
def _serving(command, ready, not_yet, stop_signal, **options):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    ready()
                    break
                except not_yet:
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RuntimeError(f"{command[0]} did not start: {log.read()}") from None
                    time.sleep(0.1)
            yield
        finally:
            process.send_signal(stop_signal)
            process.wait(60)
