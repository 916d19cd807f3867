"""Whole episodes on both real engines, with a tiny model that was taught its calls."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Weights
from rollbook_learner.engines.logprobs import Pass, token_logprobs
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage import trajectory_format
from tests.support import mcp_servers
from tests.support.engines import TOLERANCE, Driver, more_tokens
from tests.support.episodes import BYTES, call, ids, player, teach, text_of
from tests.support.models import EOS, load, make_model, reference_chosen
from tests.support.records import group

SERVER = """
import asyncio, os
from mcp.server.mcpserver import MCPServer

server = MCPServer("faults", log_level="ERROR")
pinged = asyncio.Event()

@server.tool()
async def hang() -> str:
    await pinged.wait()
    return "released"

@server.tool()
async def die() -> str:
    os._exit(1)

@server.tool()
async def ping() -> str:
    pinged.set()
    return "<|end|>pong"

server.run()
"""
HE_LLO = BYTES.convert_tokens_to_ids(["he", "llo"])
REPLIES = {
    "A": [*HE_LLO, *ids(f" {call('ping')}"), EOS],
    "B": [*ids(call("hang")), EOS],
    "C": [*ids(call("die")), EOS],
}
GREEDY = {"top_k": 1, "tool_call_parser": "pythonic", "max_new_tokens": 14, "max_turns": 2}


@pytest.fixture(
    scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def started(request, tiny_model):
    settings = SamplerSettings(engine=request.param, max_turns=2)
    driver = Driver(tiny_model, ModelSettings(name=str(tiny_model)), settings)
    yield driver
    driver.close()


@pytest.fixture
def driver(started):
    started.update(0, None)
    return started


@pytest.fixture(scope="module")
def taught(tiny_model, tmp_path_factory):
    """A model that makes the calls of `REPLIES`, and the settings that give it their tools."""
    folder = tmp_path_factory.mktemp("taught")
    faults = {"command": "python", "args": ["-c", SERVER]}
    servers = mcp_servers.server_file(folder, faults=faults)
    settings = GREEDY | {"mcp_servers": servers, "tool_connections": "shared"}
    return teach_replies(tiny_model, folder / "model", settings, REPLIES), settings


def teach_replies(base, folder, settings, replies):
    async def lessons():
        async with player(base, **settings) as play:
            chat, tools = play.agent.chat, play.agent.toolbox.schemas
            return [
                (chat.opening([{"role": "user", "content": prompt}], tools).ids.tolist(), reply)
                for prompt, reply in replies.items()
            ]

    return teach(base, folder, asyncio.run(lessons()))


def learner_logprobs(model, trajectories):
    """Return the learner's and the sampler's log-probs of a stored group's trained tokens."""
    stored = [trajectory_format.decode(trajectory_format.encode(each)) for each in trajectories]
    examples = examples_of(group([1.0] * len(stored), stored), ObjectiveSettings(), {0: 0, 1: 0})
    network = Policy(ModelSettings(name=str(model)), LearnerSettings(), 0).network
    with torch.no_grad():
        work = Pass.of(examples)
        ours = token_logprobs(network, work, network.tree_states(work.tree), 512)[0].numpy()
    return examples, ours, np.concatenate([each.behaviour_logprobs for each in examples])


def test_he_llo_stays_two_ids_in_the_next_prompt_the_store_and_the_batch(driver, taught):
    model, settings = taught
    driver.update(1, Weights("full", model))

    async def scenario():
        async with player(model, **settings | {"top_k": 0, "temperature": 0.2}) as play:
            return await play(driver.engine, "A", size=2)

    made = driver.run(scenario())
    [row] = made[0].rows
    first, second = row.spans
    assert len(ids("hello")) == 1
    assert row.tokens[first.start : first.stop].tolist() == REPLIES["A"]
    between = row.tokens[first.stop : second.start].tolist()
    assert text_of(between) == "\n<|start|>tool\n<|end|>pong<|end|>\n<|start|>assistant\n"
    assert between.count(EOS) == 1
    # The second turn's log-probs are right only if the engine was given these very ids.
    with torch.no_grad():
        expected = reference_chosen(load(model), row.tokens, second.start, made[0].sampling)
    np.testing.assert_allclose(second.logprobs, expected, atol=5 * TOLERANCE)
    examples, ours, theirs = learner_logprobs(model, made)
    assert examples[0].tokens[examples[0].positions[:2]].tolist() == HE_LLO
    assert not set(examples[0].positions) & set(range(first.stop, second.start))
    np.testing.assert_allclose(ours, theirs, atol=5 * TOLERANCE)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.6}, {"temperature": 1.3, "top_p": 0.8}, {"frequency_penalty": 0.7}],
)
def test_every_turn_has_a_ratio_of_one_on_equal_weights(driver, tiny_model, toys, sampling):
    settings = {"environment": f"{toys}:Chatter", "max_turns": 3, "stop_tokens": [*range(100, 160)]}

    async def scenario():
        async with player(tiny_model, **settings, **sampling) as play:
            return await play(driver.engine, size=4)

    made = driver.run(scenario())
    assert [len(each.rows[0].turns) for each in made] == [3] * 4
    _, ours, theirs = learner_logprobs(tiny_model, made)
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)


def test_weights_change_within_and_between_turns(driver, tiny_model, toys, tmp_path):
    folders = {version: make_model(tmp_path / str(version), seed=version) for version in (1, 2)}
    models = {0: load(tiny_model)} | {version: load(each) for version, each in folders.items()}

    class Updating:
        turns = 0

        async def generate(self, prompt, seeds, sampling, pictures):
            self.turns += 1
            if self.turns == 3:
                await driver.engine.update(2, Weights("full", folders[2]))
            endless = replace(sampling, stop_token_ids=())
            running = asyncio.create_task(driver.engine.generate(prompt, seeds, endless))
            if self.turns == 2:
                await more_tokens(driver.engine, 3)
                await driver.engine.update(1, Weights("full", folders[1]))
            return await running

    async def scenario():
        settings = {"environment": f"{toys}:Chatter", "max_turns": 3, "max_new_tokens": 80}
        async with player(tiny_model, context_margin=0, **settings) as play:
            return await play(Updating())

    [row] = driver.run(scenario())[0].rows
    assert [[span.version for span in turn] for turn in row.turns] == [[0], [0, 1], [2]]
    assert [turn[-1].stop - turn[0].start for turn in row.turns] == [80] * 3
    for span in row.spans:
        with torch.no_grad():
            model, tokens = models[span.version], row.tokens[: span.stop]
            expected = reference_chosen(model, tokens, span.start, Sampling(80))
        np.testing.assert_allclose(span.logprobs, expected, atol=TOLERANCE)


def test_a_tool_that_hangs_or_a_server_that_dies_costs_one_call(driver, taught):
    model, settings = taught
    driver.update(1, Weights("full", model))

    async def scenario():
        async with player(model, **settings, tool_timeout=1) as play:
            found = await play(driver.engine, "B")
        async with player(model, **settings) as play:
            waiting = asyncio.create_task(play(driver.engine, "B"))
            await more_tokens(driver.engine, len(REPLIES["B"]))
            # Only this other episode's call can end the wait.
            found += await play(driver.engine, "A") + await waiting
            return found + await play(driver.engine, "C") + await play(driver.engine, "A")

    turns = [each.episode.turns for each in driver.run(scenario())]
    late, _, released, lost, again = (each[0].calls[0] for each in turns)
    assert (late.failure, lost.failure) == ("toolfailed", "toolfailed")
    assert "1 s" in late.result
    assert (released.result, again.result) == ("released", "<|end|>pong")
    assert all(len(each) == 2 for each in turns)


def test_episodes_use_two_published_servers_over_both_transports(driver, tiny_model, tmp_path):
    reply = "[get_current_time(timezone='UTC'), get-sum(a=2, b=3)]"
    with mcp_servers.everything_over_http() as web:
        servers = mcp_servers.server_file(tmp_path, time=mcp_servers.time_server(), web=web)
        settings = GREEDY | {"mcp_servers": servers, "max_new_tokens": 60}
        settings |= {"allow_tools": ["get_current_time", "get-sum"], "context_margin": 0}
        model = teach_replies(tiny_model, tmp_path / "model", settings, {"A": [*ids(reply), EOS]})

        driver.update(1, Weights("full", model))

        async def scenario():
            async with player(model, **settings) as play:
                return await play(driver.engine, "A", size=3)

        made = driver.run(scenario())
    for each in made:
        now, total = each.episode.turns[0].calls
        assert json.loads(now.result)["timezone"] == "UTC"
        assert total.result == "The sum of 2 and 3 is 5."
    _, ours, theirs = learner_logprobs(model, made)
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)
