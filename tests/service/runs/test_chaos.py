"""The short form of benchmarks/faults.py."""

import pytest

from tests.support.chaos import Chaos
from tests.support.failing_servers import FailingServers
from tests.support.ray_nodes import RayNodes

pytestmark = pytest.mark.cluster


@pytest.mark.usefixtures("new_server_store")  # which skips it where there are no servers
def test_a_run_on_two_nodes_with_two_ranks_outlives_its_workers_and_a_node(tmp_path, tiny_model):
    faults = ["stall_sampler", "kill_rewarder", "crash_postgres", "freeze_learner", "kill_node"]
    # GPUs that Ray only counts, so that the ranks are placed as if sharing them with the sampler.
    with FailingServers(tmp_path) as servers, RayNodes(gpus=1) as nodes:
        chaos = Chaos(tmp_path, tiny_model, 0, "learner.ranks=2", servers=servers, nodes=nodes)
        report = chaos.run([faults[:-1], faults[-1:]])
    assert chaos.faults.total() >= 4
    assert report["restarts"]["learner"] >= 2
    assert not chaos.exits


@pytest.mark.usefixtures("new_server_store")
def test_a_run_with_two_ranks_outlives_its_servers(tmp_path, tiny_model):
    """Without Ray, as each failover replaces every worker, and forked ones start at once."""
    bursts = [
        ["kill_minio", "s3_error_in_200", "s3_slow_down", "s3_cut_short"],
        ["rotate_keys", "fail_over_with_loss"],
        ["demote_primary", "restart_postgres", "corrupt_checkpoint"],
    ]
    with FailingServers(tmp_path) as servers:
        chaos = Chaos(tmp_path, tiny_model, 0, "learner.ranks=2", servers=servers, launcher="local")
        report = chaos.run(bursts)
    assert chaos.faults.total() >= 8
    assert report["s3_errors"].keys() >= {"error_in_200", "slow_down", "cut_short"}
    assert report["restarts"]["learner"] >= 2
    assert not chaos.exits


def test_a_run_on_the_embedded_store_outlives_its_workers_and_its_node(tmp_path, tiny_model):
    chaos = Chaos(tmp_path, tiny_model, 0, launcher="local")
    report = chaos.run([["freeze_writer", "kill_sampler"], ["corrupt_version", "kill_node"]])
    assert chaos.faults.total() == 4
    assert report["restarts"].keys() >= {"sampler", "rewarder"}
