"""examples/verifiers, on the real package, against the API and a sampler with scripted replies."""

import json
import subprocess
from contextlib import ExitStack, suppress

import pytest
from pydantic import SecretStr

from rollbook_core.net.guard import Tokens
from rollbook_storage.queues.groups import load_groups
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.environments import ROOT, python_with, started
from tests.support.records import query
from tests.support.service import serving
from tests.support.stage import Stage

TOKEN = "a-token-for-this-test"
# Both commands in one process, since verifiers takes seconds to import.
PROGRAM = """
import contextlib, io, sys, agent
_, url = sys.argv
sys.argv[1:] = ["tasks"]
with contextlib.redirect_stdout(io.StringIO()) as rows:
    agent.main()
print(rows.getvalue().splitlines()[0], flush=True)
sys.argv[1:] = ["play", "--url", url, "--run", "run", "--workers", "1"]
agent.main()
"""


def test_a_verifiers_environment_plays_episodes_and_posts_their_rewards(
    tiny_model, tmp_path, monkeypatch
):
    python = python_with("verifiers")
    with ExitStack() as stack:
        store = stack.enter_context(Store(StoreSettings(), tmp_path / "run", create=True))
        store.backend.prepare()
        stage = Stage(stack, store, tiny_model, monkeypatch)
        stage.client.cancel_task(stage.task_id)
        url = stack.enter_context(serving(store, tokens=Tokens(SecretStr(TOKEN))))
        own = {"HOME": str(tmp_path), "ROLLBOOK_API_TOKEN": TOKEN}
        command = [python, "-c", PROGRAM, url]
        options = {"cwd": ROOT / "examples" / "verifiers", "stdout": subprocess.PIPE, "env": own}
        agent = stack.enter_context(started(command, **options))
        row = json.loads(agent.stdout.readline())
        assert row["prompt"] == "What is 2 + 1?"
        stage.client.add_task(row.pop("prompt"), columns=row)
        with stage.sampler("It is 3.", "4", "Then 3."):
            while not (found := query(store, "SELECT group_id FROM trajectories")):
                with suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"the agent ended with {agent.wait(0.1)}")
        with stage.run.change() as db:
            stage.run.update(db, status="finished")
        assert agent.wait(120) == 0
        with stage.run.read() as db:
            [group] = load_groups(db, [found[0][0]])
        at_once, second_try = (record.trajectory for record in group.records)
        assert (at_once.episode.reward, second_try.episode.reward) == (1, 0.5)
        assert second_try.episode.turns[0].observation == "That is wrong. Try again."
        assert len(second_try.rows) == 1  # its history came back as it was sampled
