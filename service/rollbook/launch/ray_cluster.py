"""Joining the Ray cluster that is there, or starting a private one on loopback."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollbook.launch.environment import (
    NO_TELEMETRY,
    allocator_settings,
    openmp_settings,
    with_variables,
)
from rollbook.launch.launcher import Cluster
from rollbook.launch.machine import is_connected_to_ray, may_have_gpu, running_cluster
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
    if is_connected_to_ray():
        yield _describe(NO_TELEMETRY)
    elif address := running_cluster():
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
    # At Ray's default of 15, any other busy program on the machine all but stops the run.
    niceness = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112
    return niceness | allocator_settings(keeps_memory=not may_have_gpu()) | openmp_settings()


def _describe(environment: dict[str, str]) -> Cluster:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    ships_files = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
    return Cluster(len(nodes), gpus, environment, ships_files)
