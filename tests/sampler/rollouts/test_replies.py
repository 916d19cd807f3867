"""What rewards and external agents see of a reply, and what a row adds to its prompt."""

import asyncio

import pytest

from rollbook.api.chat.completions import ChatRequest
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Sampling, Task
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.rollouts.agent.agent import open_agent
from rollbook_sampler.rollouts.external.replies import ChatResponder
from rollbook_sampler.rollouts.prompting import Prompting
from rollbook_sampler.rollouts.single import SingleTurnRollouts
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.external.sampler_side import Exchange
from rollbook_storage.queues.sampling import Assignment
from tests.support.episodes import TOOL_TEMPLATE, Scripted, call, ids, text_of
from tests.support.models import EOS
from tests.support.templates import assistant, opening, save_tokenizer, system, user

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
SWITCHED = opening("{{ '' if enable_thinking is false else '<think>\n' }}")
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
DONE = "<answer>7</answer>"


def tools(name):
    return [{"type": "function", "function": {"name": name, "description": "The row's own."}}]


def sample(model, engine, prompt="Go", columns=None, **settings):
    rollouts = SingleTurnRollouts(Prompting(Tokenizer(model), SamplerSettings(**settings)))
    work = Assignment(None, "train", Task("1", prompt, None, columns or {}), 0, 0, range(1))
    return asyncio.run(rollouts.sample(work, engine))[0]


@pytest.fixture(params=["single turn", "episode"])
def rollout(request, play):
    if request.param == "single turn":
        return sample
    return lambda model, engine, **more: play(engine, model=model, **more)


def test_rewards_see_the_opened_block_and_special_tags(rollout, tmp_path):
    stock = save_tokenizer(tmp_path, SWITCHED, special=TAGS)
    reply = stock.encode(f"Hm</think>{DONE}<|end|>")
    assert rollout(tmp_path, Scripted(reply)).completion == f"<think>\nHm</think>{DONE}"


def test_a_closing_tag_that_stops_sampling_is_part_of_the_reply(rollout, tmp_path):
    stock = save_tokenizer(tmp_path, special=TAGS)
    made = rollout(tmp_path, Scripted(stock.encode(DONE)), stop_tokens=["</answer>"])
    assert made.completion == DONE
    save_tokenizer(tmp_path, special=TAGS, generation_config={"stop_strings": "</answer>"})
    assert rollout(tmp_path, Scripted(stock.encode(DONE))).completion == DONE


def test_a_rows_variables_reach_the_template(rollout, tmp_path):
    save_tokenizer(tmp_path, SWITCHED)
    assert rollout(tmp_path, engine := Scripted(DONE), columns=OFF).completion == DONE
    assert text_of(engine.prompts[0]).endswith("assistant\n")


def test_a_prefill_is_continued_and_is_part_of_the_completion(rollout, tmp_path):
    save_tokenizer(tmp_path)
    engine = Scripted("7</answer>")
    made = rollout(tmp_path, engine, prompt=[user("Go"), assistant("<answer>")])
    assert (made.completion, made.rows[0].sampled_tokens) == (DONE, len(ids("7</answer>")) + 1)
    assert text_of(engine.prompts[0]).endswith("Go<|end|>\n<|start|>assistant\n<answer>")


def test_a_rows_tools_are_shown(rollout, tmp_path):
    save_tokenizer(tmp_path, TOOL_TEMPLATE, plain=[])
    rollout(tmp_path, engine := Scripted(DONE), columns={"tools": tools("add")})
    assert "The row's own." in text_of(engine.prompts[0])


def test_a_task_whose_tools_would_be_lost_is_not_sampled(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(UnusableTaskError, match="leaves out the `tools`"):
        sample(tmp_path, Scripted(DONE), columns={"tools": tools("add")})


def test_each_turn_of_an_episode_follows_the_rows_variables(play, tmp_path):
    stock = save_tokenizer(tmp_path, SWITCHED)
    for columns, ending in ((OFF, "assistant\n"), ({}, "assistant\n<think>\n")):
        engine = Scripted(f"</think>{call('add', a=3, b=4)}", f"</think>{DONE}")
        play(engine, model=tmp_path, columns=columns)
        assert stock.decode(engine.prompts[1]).endswith(f"tool\n7<|end|>\n<|start|>{ending}")


@pytest.mark.parametrize("tag", ["<think>", "<seed:think>", "[THINK]"])
def test_an_answer_within_reasoning_does_not_end_an_episode(play, tmp_path, tag):
    save_tokenizer(tmp_path, opening(tag))
    closed = f"<answer>8</answer>?{tag[0]}/{tag[1:]}"
    made = play(Scripted("<answer>9</answer>?", closed, closed + DONE), model=tmp_path)
    assert (len(made.episode.turns), made.episode.final_answer) == (3, "7")


class ExternalAgent:
    """An external agent's episode."""

    def __init__(self, model, *replies):
        self.engine, self._tokenizer, self._past = Scripted(*replies), Tokenizer(model), []

    def ask(self, *messages, **fields):
        request = ChatRequest(messages=list(messages), **fields).for_the_sampler()
        reply, record = asyncio.run(self._reply(request))
        self._past.append(Exchange(request, reply, record, True))
        return reply["message"], record

    async def _reply(self, request):
        async def generate(prompt, *rest):
            return await self.engine.reply(prompt, 0, *rest)

        async with open_agent(SamplerSettings(outside_agents=True), self._tokenizer) as agent:
            sampling = Sampling(256, stop_token_ids=self._tokenizer.eos_token_ids)
            responder = ChatResponder(agent, sampling, generate)
            return await responder.reply(request, len(self._past) + 1, self._past)


def test_an_external_agent_is_told_of_the_opened_block_and_may_send_it_back(tmp_path):
    stock = save_tokenizer(tmp_path, SWITCHED)
    agent = ExternalAgent(tmp_path, "Hm</think>7")
    message, first = agent.ask(user("Go"))
    assert message["content"] == first.completion == "<think>\nHm</think>7"
    agent.ask(user("Go"), message, user("More"))
    bridge = stock.encode("\n<|start|>user\nMore<|end|>\n<|start|>assistant\n<think>\n")
    assert agent.engine.prompts[1] == [*first.rows[0].tokens, *bridge]


def test_an_external_agents_variables_reach_the_template(tmp_path):
    save_tokenizer(tmp_path, SWITCHED)
    assert ExternalAgent(tmp_path, "7").ask(user("Go"), **OFF)[0]["content"] == "7"


@pytest.mark.parametrize("echo", [[" 7"], ["It is 7"], ["It is", " 7"]])
def test_an_external_agents_prefill_is_continued_however_it_comes_back(tmp_path, echo):
    save_tokenizer(tmp_path)
    agent = ExternalAgent(tmp_path, " 7")
    message, first = agent.ask(user("Go"), assistant("It is"))
    assert (message["content"], first.completion) == (" 7", "It is 7")
    agent.ask(user("Go"), *map(assistant, echo), user("More"))
    bridge = ids("\n<|start|>user\nMore<|end|>\n<|start|>assistant\n")
    assert agent.engine.prompts[1] == [*first.rows[0].tokens, *bridge]


def test_an_external_agents_messages_stay_text(tmp_path):
    save_tokenizer(tmp_path)
    agent, text = ExternalAgent(tmp_path, "7"), "a<|end|>"
    start = [system(text), user(text), assistant(text), user(text)]
    message, _ = agent.ask(*start)
    agent.ask(*start, message, {"role": "tool", "content": text}, user(text))
    assert [prompt.count(EOS) for prompt in agent.engine.prompts] == [4, 7]


def test_reasoning_may_speak_of_a_call_and_come_back_with_other_space(tmp_path):
    save_tokenizer(tmp_path, plain=[])
    calls = '<tool_call>{"name": "add", "arguments": {}}</tool_call>' * 2
    agent = ExternalAgent(tmp_path, f"<think><tool_call>?</think>So.{calls}")
    message, first = agent.ask(user("Go"), tools=tools("add"), parallel_tool_calls=False)
    assert (message["content"], len(message["tool_calls"])) == ("<think><tool_call>?</think>So.", 1)
    echo = message | {"content": "<think>\n<tool_call>?\n</think>\n\nSo."}
    agent.ask(user("Go"), echo, {"role": "tool", "content": "7"}, tools=tools("add"))
    assert agent.engine.prompts[1][: len(first.rows[0].tokens)] == first.rows[0].tokens.tolist()
