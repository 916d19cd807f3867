"""How busy slow tools leave the engine, and what one row an episode saves in training.

    python benchmarks/agents.py [busy] [training]

`busy` runs the real sampler, store and an MCP server whose tool takes a second. The model is not
trained to call it, so every reply is read as a call. `training` takes steps on the same 8-turn
episodes, laid out as Rollbook does and as a sequence for each turn.
"""

import json
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Row, Sampling, Span, Task, Trajectory
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_sampler.engines.transformers.backend import TransformersBackend
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.tool_parsers import Call
from rollbook_sampler.tool_parsers.pythonic import Pythonic
from rollbook_sampler.worker import Sampler
from rollbook_storage.queries import reports
from rollbook_storage.queues.evals import request_eval
from rollbook_storage.queues.groups import Group, Record
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

MODEL = ModelSettings(name="HuggingFaceTB/SmolLM2-135M-Instruct", use_peft=True)
EPISODES, AT_ONCE, TURNS, NEW_TOKENS = 128, 64, 4, 24
GROUP, LONG_TURNS, PROMPT, REPLY, RESULT = 4, 8, 100, 20, 20
SERVER = """
import asyncio
from mcp.server.mcpserver import MCPServer

server = MCPServer("slow", log_level="ERROR")

@server.tool()
async def wait() -> str:
    await asyncio.sleep(1)
    return "Go on."

server.run()
"""


def busy() -> None:
    steps: list[tuple[float, float]] = []
    step = Batch.step

    def timed(batch: Batch, arrivals: list) -> list:
        began = time.monotonic()
        finished = step(batch, arrivals)
        steps.append((began, time.monotonic()))
        return finished

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Batch, "step", timed),
        patch.object(Pythonic, "parse", lambda *_: [Call(None, "wait", {})]),
    ):
        episodes = sample_episodes(Path(folder))
    calls = [call for each in episodes for turn in each.episode.turns for call in turn.calls]
    assert not any(call.failure for call in calls)
    seconds, working = steps[-1][1] - steps[0][0], sum(end - start for start, end in steps)
    tokens = sum(each.completion_tokens for each in episodes)
    print(f"{len(episodes)} episodes, {len(calls)} calls and {tokens} tokens in {seconds:.0f} s")
    print(f"A call took {np.mean([call.seconds for call in calls]):.2f} s on average")
    print(f"The engine was busy {working / seconds:.1%} of the time")


def sample_episodes(folder: Path) -> list[Trajectory]:
    servers = {"mcpServers": {"slow": {"command": "python", "args": ["-c", SERVER]}}}
    (folder / "servers.json").write_text(json.dumps(servers))
    settings = SamplerSettings(
        mcp_servers=str(folder / "servers.json"),
        tool_connections="shared",
        tool_call_parser="pythonic",
        max_turns=TURNS,
        max_new_tokens=NEW_TOKENS,
        max_concurrent_rollouts=AT_ONCE,
    ).for_hardware(backend=TransformersBackend(), has_gpu=False)
    tasks = [Task(str(i), f"What is {i} + {i % 7}?") for i in range(EPISODES)]
    with Store(StoreSettings(), folder, create=True) as store:
        store.backend.prepare()
        run, order = store.ensure_run("busy"), TaskOrder(None)
        with WorkerSession(run, "driver") as driver:
            lifecycle = Lifecycle(driver)
            lifecycle.become_driver()
            lifecycle.set_status("running")
            run.scratch.mkdir(parents=True, exist_ok=True)
            request_eval(run, add_dataset(run, "eval", "sums", "digest", tasks, order), 0)
            sampler = Sampler(run, SamplerJob(MODEL, settings, 0, order, None))
            (thread := threading.Thread(target=sampler.run)).start()
            while thread.is_alive() and reports.progress(run).queues != {"sampled": EPISODES}:
                time.sleep(0.5)
            lifecycle.set_status("stopping")
            thread.join()
        return [trajectory for _, trajectory in reports.all_trajectories(run)]


def training() -> None:
    random = np.random.default_rng(0)
    prompt = random.integers(100, 40_000, PROMPT)
    episodes = [made_up_episode(prompt, random) for _ in range(GROUP)]
    apart = [replace(each, rows=a_row_a_turn(each.rows[0])) for each in episodes]
    # A budget of one token gives each row a pass of its own, with no padding and no sharing.
    seconds = {
        "A row an episode": time_step(episodes, None),
        "A row a turn": time_step(apart, 1),
    }
    for name, (taken, norm) in seconds.items():
        print(f"{name}: {taken:.1f} s a step, gradient norm {norm:.5f}")
    print(f"{seconds['A row a turn'][0] / seconds['A row an episode'][0]:.1f} times as fast")


def made_up_episode(prompt: np.ndarray, random: np.random.Generator) -> Trajectory:
    rest = random.integers(100, 40_000, LONG_TURNS * (REPLY + RESULT) - RESULT)
    unknown = np.full(REPLY, np.nan, np.float32)
    starts = (PROMPT + turn * (REPLY + RESULT) for turn in range(LONG_TURNS))
    spans = tuple(Span(start, 0, unknown, turn=turn) for turn, start in enumerate(starts, 1))
    row = Row(np.concatenate([prompt, rest]).astype(np.int32), spans)
    return Trajectory((row,), "", "answered", Sampling(REPLY), seed=0, origin="given")


def a_row_a_turn(row: Row) -> tuple[Row, ...]:
    return tuple(Row(row.tokens[: span.stop], (span,)) for span in row.spans)


def time_step(episodes: list[Trajectory], budget: int | None) -> tuple[float, float]:
    """Return the faster of two steps, and the first one's gradient norm."""
    records = [Record(i, each, float(i % 2), i % 2 - 0.5) for i, each in enumerate(episodes)]
    group = Group(0, Task("0", ""), 0, 0, 0, records)
    settings = LearnerSettings(micro_batch_tokens=budget)
    trainer = Trainer(Policy(MODEL, settings, 0), ObjectiveSettings(), settings)
    found = []
    for done in range(2):
        began = time.monotonic()
        outcome = trainer.train_step([group], done, {})
        found.append((time.monotonic() - began, outcome.metrics["grad_norm"]))
    return min(found)[0], found[0][1]


if __name__ == "__main__":
    for name in sys.argv[1:] or ["busy", "training"]:
        {"busy": busy, "training": training}[name]()
