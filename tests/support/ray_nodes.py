"""A Ray cluster of several nodes on loopback."""

import os
import secrets
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rollbook.launch.environment import NO_TELEMETRY
from tests.support.servers import free_port

RAY = str(Path(sys.executable).with_name("ray"))
_MEMORY = 80 << 20
# `ray start --address` refuses the setting that keeps a node on loopback.
_JOIN = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, gpus, agent = sys.argv[1:]
options = dict(num_cpus=2, num_gpus=int(gpus), object_store_memory={_MEMORY}, node_manager_port=0)
options |= dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=int(agent))
node = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **options), head=False)
print("Ray runtime started")
signal.pause()
"""


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def assert_all_end(processes):
    deadline = time.monotonic() + 90
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process.cmdline()} outlived its run"
                time.sleep(0.1)


class RayNodes:
    def __init__(self, *, takes_jobs=False, gpus=0):
        self._takes_jobs, self._gpus, self.nodes = takes_jobs, gpus, []

    def __enter__(self):
        self._home = tempfile.TemporaryDirectory(
            prefix="rb-", dir="/tmp", ignore_cleanup_errors=True
        )
        home, port, self._jobs_port = self._home.name, free_port(), free_port()
        # Without this file Ray asks cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        self.address, self.jobs_address = f"127.0.0.1:{port}", f"http://127.0.0.1:{self._jobs_port}"
        self.environment = os.environ | NO_TELEMETRY
        self.environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": self.address,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
        }
        head = [RAY, "start", "--block", "--head", "--node-ip-address=127.0.0.1", f"--port={port}"]
        head += [f"--temp-dir={home}", "--disable-usage-stats", f"--object-store-memory={_MEMORY}"]
        head += ["--min-worker-port=0", "--max-worker-port=0", "--num-cpus=2"]
        head += [f"--ray-client-server-port={free_port()}", f"--num-gpus={self._gpus}"]
        head += [f"--dashboard-agent-listen-port={(agent := free_port())}"]
        dashboard = [f"--dashboard-port={self._jobs_port}", "--dashboard-host=127.0.0.1"]
        try:
            self._start(
                head + (dashboard if self._takes_jobs else ["--include-dashboard=false"]), agent
            )
            self.add_node()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            kill_family(node)
        self._home.cleanup()

    def add_node(self):
        agent = free_port()
        self._start([sys.executable, "-c", _JOIN, self.address, str(self._gpus), str(agent)], agent)

    def kill_second_node(self):
        kill_family(self.nodes.pop())

    def node_of(self, pid):
        ancestors = psutil.Process(pid).parents()
        return next(number for number, node in enumerate(self.nodes) if node in ancestors)

    def _start(self, command, jobs_agent):
        log = Path(self._home.name, f"{secrets.token_hex(4)}.log")
        with log.open("w") as out:
            environment = self.environment | {"PYTHONUNBUFFERED": "1"}
            node = psutil.Popen(command, stdout=out, stderr=out, env=environment)
        self.nodes.append(node)
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in log.read_text() or not self._serves(jobs_agent):
            assert all(each.poll() is None for each in (self.nodes[0], node)), self._logs()
            assert time.monotonic() < deadline, self._logs()
            time.sleep(0.2)

    def _logs(self):
        return "\n".join(log.read_text() for log in Path(self._home.name).glob("*.log"))

    def _serves(self, port):
        with socket.socket() as probe:
            return not self._takes_jobs or probe.connect_ex(("127.0.0.1", port)) == 0
