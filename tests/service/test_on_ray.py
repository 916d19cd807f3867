"""The command on a real, local Ray cluster. Resuming needs no Ray, so it is done without."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support import local_workers
from tests.support.mcp_servers import CALCULATOR_FILE, ROOT
from tests.support.models import make_model
from tests.support.network import STRACE, assert_only_loopback, is_loopback, works
from tests.support.ray_nodes import assert_all_end
from tests.support.servers import on_store
from tests.support.service import launched, read_until

# The runs are an agent's, so that its MCP server is among the processes.
AGENT = [
    *("model.use_peft=true", "learner.learning_rate=1e-4", "data.max_eval_tasks=4"),
    *(f"sampler.mcp_servers={CALCULATOR_FILE}", "sampler.environment=toys.py:Chatter"),
    *("sampler.max_turns=2", f"sampler.stop_tokens={[*range(200, 320)]}"),
    *("rewards=[environment]", "sampler.tool_connections=shared"),
]


@pytest.fixture
def agent(on_ray):
    shutil.copy(ROOT / "tests/sampler/rollouts/toys.py", on_ray.folder)
    return on_ray


def test_a_run_stays_on_loopback_and_ctrl_c_stops_it_after_a_checkpoint(
    agent, new_server_store, monkeypatch
):
    store = new_server_store()
    words = [*AGENT, *on_store(store), "sampler.replicas=2", "learner.save_steps=1000"]
    can_trace = works(STRACE)

    def sql(query):
        return agent.sql(query, url=store.database_url)

    with launched(*words, "learner.max_steps=1000", prefix=STRACE if can_trace else ()) as process:
        shown = read_until(process, r"step +3/")
        family = process.children(recursive=True)
        sockets = []
        for each in family:
            with suppress(psutil.NoSuchProcess):
                sockets += [s for s in each.net_connections() if s.status == "LISTEN"]
        assert "already running" in agent.refusal("train", "toy.yaml", *words)
        roles = sql("SELECT role, count(*) FROM workers GROUP BY 1 ORDER BY 1")
        process.stdout.close()  # as when the same Ctrl-C ends `| tee`
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130
        assert_all_end(family)

    assert roles == [("driver", 1), ("learner", 1), ("rewarder", 1), ("sampler", 2)]
    assert sockets
    assert [s.laddr for s in sockets if not is_loopback(s.laddr.ip)] == []
    if can_trace:
        assert_only_loopback(agent.folder / "trace")
    assert [line for line in shown.splitlines() if re.search("Traceback|token\\b|WARN", line)] == []
    [(status, step)] = sql("SELECT status, step FROM runs")
    assert status == "stopped"

    local_workers.install(monkeypatch)
    shown = agent.train(*words, f"learner.max_steps={step + 3}")
    assert f"Resuming from the checkpoint of step {step}.\n" in shown
    assert sql("SELECT count(*), max(policy_version) FROM steps") == [(step + 3, step + 3)]
    assert sql("SELECT count(*) FROM trajectories WHERE reason = 'rolled_back'") == [(0,)]


def test_a_killed_driver_leaves_no_process_and_its_run_resumes(agent, monkeypatch):
    model = make_model(agent.folder / "capped", "gemma2")
    words = [*AGENT, "learner.save_steps=2", f"model.name={model}"]
    with launched(*words, "learner.max_steps=1000") as process:
        shown = read_until(process, r"step +3/")
        # What a worker says of a fast path reaches the terminal, and not again for each version.
        assert 1 <= shown.count("Running gemma2 without tree attention") <= 2
        family = process.children(recursive=True)
        assert ["server.py"] in [each.cmdline()[-1:] for each in family if each.is_running()]
        # Ray's two agents would linger for a minute.
        rays_agents = [each for each in family if each.is_running() and "Agent" in each.name()]
        process.kill()
        assert_all_end(set(family) - set(rays_agents))
        for each in rays_agents:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    last = agent.value("SELECT step FROM runs") + 2

    local_workers.install(monkeypatch)
    agent.train(*words, f"learner.max_steps={last}")
    assert agent.sql("SELECT count(*), max(step) FROM steps") == [(last, last)]


def test_one_process_can_start_a_second_cluster_as_a_warm_start_does(on_ray):
    script = (
        "from rollbook.launch.ray_cluster import ray_cluster\n"
        "for _ in range(2):\n"
        "    with ray_cluster() as cluster: print('nodes:', cluster.nodes)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("nodes: 1") == 2


@pytest.mark.vllm
@pytest.mark.parametrize("weights", ["model.use_peft=false", "model.use_peft=true"])
def test_vllm_drives_a_run_and_agrees_with_the_learner_after_every_update(on_ray, weights):
    words = [
        weights,
        "sampler.engine=vllm",
        "sampler.update_in_flight=true",
        "sampler.temperature=0.8",
    ]
    with launched(
        *words, "learner.max_steps=8", "learner.learning_rate=6e-3", "sampler.max_prompt_tokens=64"
    ) as process:
        shown = process.stdout.read()
        assert process.wait() == 0, shown
    [(checked, gap)] = on_ray.sql("SELECT count(logprob_gap), max(logprob_gap) FROM steps")
    assert checked == 8
    assert 0 < gap < 1e-4
    # Both evaluations have the same seeds, so only new weights make their replies differ.
    replies = "SELECT count(DISTINCT completion), count(*) FROM trajectories WHERE split = 'eval'"
    [(distinct, count)] = on_ray.sql(replies)
    assert distinct > 0.75 * count
    if weights == "model.use_peft=false":  # an adapter learns too little in so few steps
        before, after = on_ray.sql("SELECT reward FROM evals ORDER BY step")
        assert after > before
