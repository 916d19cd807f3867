"""Joining the Ray cluster that is there, or starting a private one on loopback."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollbook.launch.launcher import NO_TELEMETRY, Cluster, with_variables
from rollbook_core.errors import RunError, first_line

_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, keeps any node on 127.0.0.1
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
# One for all of this process's private clusters, as Ray reads a token only once.
_TOKEN = secrets.token_hex(32)
_OBJECT_STORE_BYTES = 80 << 20  # Ray's least: everything travels through our own store


@contextmanager
def ray_cluster() -> Iterator[Cluster]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield _describe(NO_TELEMETRY)
    elif address := _running_cluster():
        with with_variables(NO_TELEMETRY), _connected(address=address):
            yield _describe(NO_TELEMETRY)
    else:
        with _private_cluster():
            yield _describe(NO_TELEMETRY | {"HOME": str(Path.home())})


@contextmanager
def _private_cluster() -> Iterator[None]:
    # A short path, because Ray puts sockets in it.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="rb-", dir=parent, ignore_cleanup_errors=True) as home:
        # Without this file Ray's own processes ask cloud metadata addresses where they are,
        # even with usage stats off. A home of their own keeps the file out of the user's.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, ".ray").mkdir(0o700)
        Path(home, ".ray", "auth_token").touch(0o600)
        Path(home, ".ray", "auth_token").write_text(_TOKEN)
        with (
            with_variables(NO_TELEMETRY | _LOOPBACK),
            _connected(
                {"HOME": home, "PYTHONUSERBASE": site.getuserbase()} | _speed_settings(),
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
                _system_config={"enable_metrics_collection": False},
            ),
        ):
            yield


@contextmanager
def _connected(while_starting: Mapping[str, str] = {}, **options: object) -> Iterator[None]:
    import ray

    try:
        try:
            with with_variables(while_starting):
                ray.init(logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise RunError(
                f"Cannot use Ray at {options['address']}: {first_line(error)}"
            ) from error
        yield
    finally:
        ray.shutdown()


def _speed_settings() -> dict[str, str]:
    wanted = {
        # Huge pages spare a CPU learner most of its page faults. glibc reads this only at start.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        # At Ray's default of 15, any other busy program on the machine all but stops the run.
        "RAY_worker_niceness": "0",
    }
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def _running_cluster() -> str | None:
    """Return RAY_ADDRESS, or the address that `ray start` left here if it still answers."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


def _describe(environment: dict[str, str]) -> Cluster:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    ships_files = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
    return Cluster(len(nodes), gpus, environment, ships_files)
