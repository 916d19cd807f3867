"""Rollbook as a team runs it: a job on two Ray nodes, Postgres and MinIO, fed over REST."""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import yaml

import rollbook
from tests.support.ray_nodes import RAY, RayNodes, kill_family
from tests.support.servers import free_port, on_store

pytestmark = pytest.mark.cluster
ROLLBOOK = [sys.executable, "-m", "rollbook"]


def eventually(find):
    deadline = time.monotonic() + 300
    while True:
        with suppress(AssertionError, rollbook.RollbookError):
            if found := find():
                return found
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_a_submitted_job_trains_on_posted_tasks_with_samplers_that_come_and_go(
    on_ray, new_server_store, tmp_path_factory
):
    store, port, logs = new_server_store(), free_port(), tmp_path_factory.mktemp("logs")
    config = yaml.safe_load((on_ray.folder / "toy.yaml").read_text())
    config["data"] = {"wait_for_tasks": True}
    config["learner"] |= {"ranks": 2, "learning_rate": 1e-4, "max_steps": 100}
    config["run"] = {"joined_roles": ["sampler"]}
    (on_ray.folder / "toy.yaml").write_text(yaml.safe_dump(config))
    tasks = [{"prompt": f"Posted {number}"} for number in range(12)]

    def sql(query):
        return on_ray.sql(query, url=store.database_url)

    with RayNodes(takes_jobs=True) as nodes, ExitStack() as stack:

        def start(name, *words):
            log = stack.enter_context((logs / name).open("w"))
            process = psutil.Popen(words, stdout=log, stderr=log, env=nodes.environment)
            stack.callback(kill_family, process)
            return process

        def submit(name, *words):
            where = ["--address", nodes.jobs_address, "--working-dir", "."]
            return start(name, RAY, "job", "submit", *where, "--", *ROLLBOOK, *words)

        settings = ["toy.yaml", *on_store(store)]
        first = start("first", *ROLLBOOK, "join", *settings)  # before the run exists
        job = submit("train", "train", *settings)
        eventually(lambda: sql("SELECT status FROM runs") == [("running",)])
        where = ["--url", store.database_url, "--blob-url", store.blob_url]
        start("serve", *ROLLBOOK, "serve", *where, "--port", str(port))
        client = stack.enter_context(rollbook.Client(f"http://127.0.0.1:{port}", "toy"))
        eventually(client.info)

        client.add_tasks(tasks[:6])
        eventually(lambda: sql("SELECT step FROM runs") == [(2,)])
        ranks = sql("SELECT pid FROM workers WHERE role = 'learner'")
        assert {nodes.node_of(pid) for (pid,) in ranks} == {0, 1}
        first.terminate()
        assert first.wait(60) == 130
        assert sql("SELECT count(*) FROM workers WHERE role = 'sampler'") == [(0,)]
        refused = on_ray.refusal("join", *settings, "sampler.temperature=2")
        assert "another config: sampler.temperature 1.0 → 2.0" in refused

        second = submit("second", "join", *settings)
        client.add_tasks(tasks[6:])
        eventually(lambda: sql("SELECT step FROM runs") == [(4,)])
        client.stop("enough")
        job.wait(120)
        assert second.wait(120) == 0, (logs / "second").read_text()

        embedded = [*ROLLBOOK, "train", "toy.yaml"]
        refusal = subprocess.run(embedded, env=nodes.environment, capture_output=True, text=True)
        assert "2 nodes, which cannot share an embedded store" in refusal.stderr

    assert sql("SELECT status, reason FROM runs") == [("stopped", "enough")]
    trained = """SELECT t.prompt, count(*) FROM trajectories j JOIN tasks t USING (task_id)
                 WHERE j.trained_count = 1 GROUP BY t.task_id, t.prompt ORDER BY t.task_id"""
    assert [prompt for prompt, _ in sql(trained)] == [task["prompt"] for task in tasks]
    assert sql("SELECT DISTINCT function FROM scores") == [("mine.py:letters",)]
    assert sql("SELECT status FROM policy_versions WHERE step = 4") == [("checkpoint",)]
    assert "Every check holds" in on_ray.run("verify", *where)
