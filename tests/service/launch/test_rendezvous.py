"""How the learner's ranks find each other."""

import subprocess
import sys

import pytest

from tests.support.network import OFFLINE, STRACE, assert_only_loopback, works
from tests.support.service import launched

pytestmark = pytest.mark.cluster
# The address of any interface stands in for a node's own, since neither is loopback.
ACROSS_NODES = """
import os, ray.util, torch
from rollbook.launch.ray_launcher import RayActor
from rollbook_learner.parallel.mesh import init_process_group
from rollbook_learner.parallel.rendezvous import Rendezvous

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
ray.util.get_node_ip_address = lambda: "0.0.0.0"
host, port = (actor := RayActor()).meeting_place()
rank = 0 if os.fork() else 1
init_process_group(Rendezvous((host, port), rank, None if rank else actor._listener), 2)
torch.distributed.all_reduce(total := torch.tensor(3 + rank))
os.write(1, b"%d " % total)
torch.distributed.barrier()
os._exit(0)
"""


def test_ranks_on_one_machine_send_nothing_elsewhere_and_leave_no_file(
    project, monkeypatch, tmp_path_factory
):
    if not works(OFFLINE + STRACE):
        pytest.skip("it needs bubblewrap and strace")
    scratch = tmp_path_factory.mktemp("t")  # short, as a socket's path must be
    monkeypatch.setenv("TMPDIR", str(scratch))
    words = "learner.ranks=2", "learner.max_steps=1", "data.eval=null"
    with launched(*words, prefix=OFFLINE + STRACE) as process:
        shown = process.stdout.read()
        assert process.wait() == 0, shown
    assert_only_loopback(project.folder / "trace")
    assert list(scratch.glob("rollbook-ranks-*")) == []


def test_ranks_on_a_network_meet_at_the_address_of_the_first():
    if not works(OFFLINE):
        pytest.skip("it needs bubblewrap")
    command = [*OFFLINE, sys.executable, "-c", ACROSS_NODES]
    assert subprocess.check_output(command, text=True).split() == ["7", "7"]
