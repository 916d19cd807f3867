"""Generated requests, valid and not, to every route of the app."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from rollbook.api.long_polling import LongPolls
from rollbook_storage.queues.external import agent_side
from rollbook_storage.queues.external.sampler_side import EpisodeHost
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.staleness import StalenessBudget
from tests.support.records import SimulatedRun
from tests.support.service import describe, serving

# Most requests name things that exist, or they would get no further than a 404.
CONFIG = """
[dictionaries.runs]
values = ["run"]
[dictionaries.ids]
values = [1, 2, 3]
[parameters]
"path.run" = { dictionary = "runs", probability = 0.9 }
"path.task_id" = { dictionary = "ids", probability = 0.7 }
"path.episode_id" = { dictionary = "ids", probability = 0.7 }
"path.group_id" = { dictionary = "ids", probability = 0.7 }
"path.trajectory_id" = { dictionary = "ids", probability = 0.7 }
"""


@pytest.mark.cluster
def test_schemathesis_finds_no_server_error(store, tmp_path, monkeypatch):
    async def at_once(_self, poll, *_):
        """No sampler runs here, so nothing is worth waiting for."""
        if (found := poll()) is not None:
            yield found

    refusal = {"error": {"message": "There is no sampler."}}
    take_reply = agent_side.take_reply
    monkeypatch.setattr(LongPolls, "follow", at_once)
    monkeypatch.setattr(agent_side, "take_reply", lambda *key: take_reply(*key) or refusal)
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(2, 1, 100))
        played.step()
        describe(
            played.run, "sampler.outside_agents=true", "rewards=[environment]", family="qwen2_5_vl"
        )
        lease: Lease = played.claim(1)[0].lease
        EpisodeHost(played.run, 600, 10_000).offer(lease, range(200))
        for _ in range(3):
            agent_side.open_episode(played.run)
        url = stack.enter_context(serving(store))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        command += [
            "--checks=not_a_server_error,response_schema_conformance",
            "--seed=0",
            "--no-color",
        ]
        command += ["--phases=fuzzing", "--max-examples=20", "--generation-database=none"]
        # These two last, as they would keep the other routes from their work.
        for which in ("--exclude-path-regex", "--include-path-regex"):
            words = [*command, which, "/(stop|pause)$"]
            result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-6000:] + result.stderr
