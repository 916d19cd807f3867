"""Whole episodes on every real engine, with the log-probs that the learner will compute."""

import asyncio
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.models.grammar import Grammar
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Sampling, Trajectory, Weights
from rollbook_learner.engines.logprobs import PackedBatch, token_logprobs
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_storage import trajectory_format
from tests.support.engines import ENGINES, TOLERANCE, more_tokens
from tests.support.episodes import BYTES, call, ids, player, teach, text_of
from tests.support.models import EOS, load, make_adapter, make_model, reference_chosen
from tests.support.records import group

HE_LLO = BYTES.convert_tokens_to_ids(["he", "llo"])
REPLY = [*HE_LLO, *ids(f" {call('ping')}"), EOS]


@pytest.fixture(params=ENGINES)
def driver(request, drivers):
    return drivers(request.param, "full")


@pytest.fixture(scope="module")
def taught(tiny_model, toys, tmp_path_factory):
    """A model that answers "A" with `REPLY`, and the settings that give it the tool."""
    settings = {
        "tools": [f"{toys}:ping"],
        "tool_call_parser": "pythonic",
        "max_new_tokens": 14,
        "max_turns": 2,
    }

    async def first_prompt():
        async with player(tiny_model, **settings) as play:
            chat, tools = play.agent.chat, play.agent.toolbox.schemas
            return chat.opening([{"role": "user", "content": "A"}], tools).ids.tolist()

    lessons = [(asyncio.run(first_prompt()), REPLY)]
    return teach(tiny_model, tmp_path_factory.mktemp("taught"), lessons), settings


def learner_logprobs(model, trajectories):
    """Return the learner's and the sampler's log-probs of a stored group's trained tokens."""
    stored = [trajectory_format.decode(trajectory_format.encode(each)) for each in trajectories]
    examples = examples_of(group([1.0] * len(stored), stored), ObjectiveSettings(), {0: 0, 1: 0})
    lm = Policy(ModelSettings(name=str(model)), LearnerSettings(), 0).lm
    with torch.no_grad():
        work = PackedBatch.of(examples)
        ours = token_logprobs(lm, work, lm.tree_states(work.tree), 512)[0].numpy()
    return examples, ours, np.concatenate([each.behaviour_logprobs for each in examples])


def test_he_llo_stays_two_ids_in_the_next_prompt_the_store_and_the_batch(driver, taught):
    model, settings = taught
    driver.update(1, Weights("full", model))

    async def scenario():
        async with player(model, **settings, temperature=0.2) as play:
            return await play(driver.engine, "A", size=2)

    made = driver.run(scenario())
    [row] = made[0].rows
    first, second = row.spans
    assert len(ids("hello")) == 1
    assert row.tokens[first.start : first.stop].tolist() == REPLY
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
    [{"temperature": 1.3, "top_p": 0.8}, {"temperature": 0.6, "frequency_penalty": 0.7}],
)
def test_every_turn_has_a_ratio_of_one_on_equal_weights(driver, tiny_model, toys, sampling):
    settings = {"environment": f"{toys}:Chatter", "max_turns": 3, "stop_tokens": [*range(100, 160)]}

    async def scenario():
        async with player(tiny_model, max_new_tokens=64, **settings, **sampling) as play:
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


WORDS = ["7", "78", "9x"]


def constrained(driver, model, sampling, lark, seeds, prompt=(5, 6, 7)):
    """Return trajectories that follow a grammar, as an external agent's are recorded."""
    grammar = Grammar(Tokenizer(model).vocabulary(), lark)
    made, prompt = [], np.array(prompt, np.int32)
    streams = [[] for _ in seeds]
    replies = [
        driver.submit(driver.engine.reply(prompt, seed, sampling, (), grammar, stream.append))
        for seed, stream in zip(seeds, streams, strict=True)
    ]
    for reply, stream in zip(replies, streams, strict=True):
        row = grammar.recorded(reply.result().row)
        assert stream == row.tokens[len(prompt) :].tolist()
        made.append(Trajectory((row,), "", reply.result().ending, sampling, 0))
    return made


def test_a_constrained_token_has_its_share_of_those_allowed_and_a_forced_one_is_context(
    driver, tiny_model
):
    lark = f'start: "<" ({" | ".join(map(json.dumps, WORDS))})'
    made = constrained(driver, tiny_model, Sampling(9, 2.0, stop_token_ids=(EOS,)), lark, range(24))
    language = [[*ids("<"), *ids(word), EOS] for word in WORDS]
    assert sorted({tuple(each.rows[0].tokens[3:]) for each in made}) == sorted(map(tuple, language))
    reference, choices = load(tiny_model), []
    for [row] in (each.rows for each in made):
        reply, logits = row.tokens[3:].tolist(), reference(torch.tensor(row.tokens[None])).logits[0]
        for place, token in enumerate(reply):
            allowed = sorted({w[place] for w in language if w[:place] == reply[:place]})
            expected = (logits[2 + place, allowed] / 2).log_softmax(0)[allowed.index(token)].item()
            assert row.spans[0].logprobs[place] == pytest.approx(expected, abs=TOLERANCE)
            choices += [expected] * (len(allowed) > 1)
    _, ours, _ = learner_logprobs(tiny_model, made)
    np.testing.assert_allclose(ours, choices, atol=TOLERANCE)


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 7, "frequency_penalty": 0.7, "top_logprobs": 12}]
)
def test_replies_to_one_prompt_under_different_grammars_each_have_a_ratio_of_one(
    driver, tiny_model, settings
):
    sampling = Sampling(20, stop_token_ids=(EOS, 9), **settings)
    schema = {"properties": {"a": {"type": "string", "maxLength": 4}}, "required": ["a"]}
    grammars = [
        "start: /[0-9]{5}/ <[9]>",
        "start: /[0-9a-f]{5}/",
        f"start: %json {json.dumps(schema)}",
    ]
    made = [t for lark in grammars for t in constrained(driver, tiny_model, sampling, lark, [1, 2])]
    assert re.fullmatch(r"[0-9]{5}", text_of(made[0].rows[0].tokens[3:-1]))
    assert (made[0].rows[0].tokens[-1], made[0].ending) == (9, "stop")
    [free] = driver.generate(np.array([5, 6, 7], np.int32), [1], sampling)
    _, ours, theirs = learner_logprobs(tiny_model, [*made, replace(made[0], rows=(free.row,))])
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.parametrize("name", ENGINES)
def test_a_grammar_still_holds_after_the_weights_change(drivers, name, kind, tiny_model, tmp_path):
    driver, sampling = drivers(name, kind), Sampling(200, stop_token_ids=(EOS,))
    folder = (
        make_model(tmp_path, seed=1)
        if kind == "full"
        else make_adapter(tmp_path, tiny_model, seed=1)
    )
    grammar = Grammar(Tokenizer(tiny_model).vocabulary(), "start: /a[0-9]{150}z/")

    async def scenario():
        prompt = np.array([5], np.int32)
        running = asyncio.create_task(driver.engine.reply(prompt, 0, sampling, (), grammar))
        await more_tokens(driver.engine, 3, running)
        await driver.engine.update(1, Weights(kind, folder))
        return await running

    row = grammar.recorded(driver.run(scenario()).row)
    assert re.fullmatch(r"a[0-9]{150}z", text_of(row.tokens[1:-1]))
