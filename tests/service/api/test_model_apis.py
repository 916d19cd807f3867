"""The three model APIs, as their makers' clients and five agent libraries really use them."""

import asyncio
import runpy
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from rollbook_storage.settings import StoreSettings
from tests.support.episodes import ids, text_of
from tests.support.models import EOS, TEMPLATE
from tests.support.records import query
from tests.support.stage import Engine, Stage, both_stores, trained_ids
from tests.support.templates import save_tokenizer, user

FRAMEWORKS = Path(__file__).parents[3] / "examples/outside/frameworks.py"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = {"name": "add", "parameters": NUMBERS}
THOUGHT = "<think>Hm, é.</think>\n\n"


class Answer(BaseModel):
    total: int


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def store_settings(request):
    on_servers = getattr(request, "param", None) == "servers"
    return request.getfixturevalue("new_server_store")() if on_servers else StoreSettings()


@pytest.fixture
def stage(store, tiny_model, tmp_path, monkeypatch):
    """Its model may reason, and has room for the libraries' own prompts."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    save_tokenizer(folder, "{# </think> #}" + TEMPLATE, plain=[])
    with ExitStack() as stack:
        yield Stage(
            stack, store, folder, monkeypatch, "sampler.max_new_tokens=200", token="the-agents-key"
        )


def claude(episode):
    return anthropic.Anthropic(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)


@pytest.fixture(scope="module")
def frameworks():
    with pytest.MonkeyPatch.context() as patch:  # which the example's own settings then outlive
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        patch.setenv("LANGSMITH_TRACING", "false")
        yield runpy.run_path(str(FRAMEWORKS))


@pytest.mark.parametrize(
    ("library", "answer", "rows"),
    [
        ("openai_agents", '{"total": 5}', 1),
        ("pydantic_ai", call("final_result", '{"total": 5}'), 1),
        ("langchain", call("Answer", '{"total": 5}'), 1),
        ("smolagents", call("final_answer", '{"answer": "5"}'), 2),  # which rewrites its calls
        ("anthropic", '{"total": 5}', 1),
    ],
)
def test_a_library_plays_with_a_tool_and_typed_output(stage, frameworks, library, answer, rows):
    replies = call("add", '{"a": 2, "b": 3}'), answer
    with stage.sampler(*replies) as engine, stage.open() as episode:
        total = frameworks[f"with_{library}"](episode.base_url, episode.api_key, "2 + 3?")
        assert int(total) == 5
        episode.finish(1)
        played, _ = stage.stored()
    assert trained_ids(played) == [[*ids(reply), EOS] for reply in replies]
    assert len(played.rows) == rows
    assert all("2 + 3?" in text_of(prompt) for prompt in engine.prompts)
    assert all(span.allowed for row in played.rows for span in row.spans)
    assert "5" in text_of(engine.prompts[1][len(engine.prompts[0]) :]).replace(replies[0], "")


def test_typed_output_has_reasoning_apart_and_the_model_is_shown_its_schema(stage):
    from langchain_openai import ChatOpenAI

    with stage.sampler(THOUGHT + '{"total": 5}') as engine, stage.open() as episode:
        model = ChatOpenAI(model="policy", base_url=episode.base_url, api_key=episode.api_key)
        assert model.with_structured_output(Answer).invoke("?") == Answer(total=5)
        llm, asked = episode.openai(), {"model": "m", "messages": [user("!")]}
        message = llm.chat.completions.parse(**asked, response_format=Answer).choices[0].message
        assert (message.parsed.total, message.reasoning_content) == (5, "Hm, é.")
        free = llm.chat.completions.create(**asked, response_format={"type": "json_object"})
        assert free.choices[0].message.content == '{"total": 5}'
    assert ['"total"' in text_of(prompt) for prompt in engine.prompts] == [True, True, False]


def test_both_clients_list_the_model_and_need_the_key(stage):
    with stage.sampler("Hi"), stage.open() as episode:
        for client in (episode.openai(), claude(episode)):
            assert [model.id for model in client.models.list()] == ["policy"]
            assert client.models.retrieve("any/name").id == "any/name"
        with pytest.raises(anthropic.AuthenticationError):
            claude(episode).with_options(api_key="another").models.list()


def test_a_response_goes_on_from_its_items_or_from_its_id(stage):
    replies = [THOUGHT + "So. " + call("add", '{"a": 1}'), "Two", "Three"]
    with stage.sampler(*replies) as engine, stage.open() as episode:
        create = episode.openai().responses.with_raw_response.create
        common = {"model": "m", "tools": [{"type": "function", **ADD}], "instructions": "Be brief."}

        def ask(**fields):
            return Response.model_validate_json(create(**common, **fields).content)

        first = ask(input="Go")
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "1"}
        second = ask(input=[user("Go"), *first.output, result])
        assert ask(input="More", previous_response_id=second.id).output_text == "Three"
        with pytest.raises(openai.UnprocessableEntityError, match="has had no reply"):
            ask(input="More", previous_response_id=f"resp_{episode.id}_9")
        episode.finish(1)
        played, _ = stage.stored()
    [row] = played.rows
    assert [row.tokens[: span.start].tolist() for span in row.spans] == engine.prompts
    assert text_of(engine.prompts[2]).count("Be brief.") == 1
    assert query(stage.store, "SELECT tool, result FROM tool_calls") == [("add", "1")]


def test_a_message_tells_why_it_stopped_and_thinks_aloud_only_if_asked(stage):
    with stage.sampler(THOUGHT + "One. Two.") as engine, stage.open() as episode:

        def ask(text, max_tokens=99, **fields):
            create = claude(episode).messages.create
            return create(model="m", messages=[user(text)], max_tokens=max_tokens, **fields)

        plain = ask("a", system=[{"type": "text", "text": part} for part in ("Be", "brief.")])
        stopped = ask("b", stop_sequences=["Two"], thinking={"type": "adaptive"})
        cut = ask("c", max_tokens=3)
    assert text_of(engine.prompts[0]).startswith("<|start|>system\nBe\n\nbrief.<|end|>")
    assert ([block.text for block in plain.content], plain.stop_reason) == (
        ["One. Two."],
        "end_turn",
    )
    assert (stopped.content[0].thinking, stopped.content[1].text) == ("Hm, é.", "One. ")
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Two")
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)


def test_logprobs_are_those_of_the_record(stage):
    with stage.sampler("é!"), stage.open() as episode:
        llm = episode.openai()
        choice = llm.chat.completions.create(model="m", messages=[user("?")], logprobs=True)
        response = llm.responses.create(input="!", include=["message.output_text.logprobs"])
    for entries in (choice.choices[0].logprobs.content, response.output[0].content[0].logprobs):
        assert bytes(b for entry in entries for b in entry.bytes).decode() == "é!<|end|>"
        assert [entry.logprob for entry in entries] == [-1] * (len(ids("é!")) + 1)


def test_what_cannot_be_done_is_refused_with_its_cause_and_costs_no_turn(stage):
    def typed(schema):
        named = {"name": "a", "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def forced(**function):
        return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}

    other = {"type": "function", "function": {"name": "sub"}}
    prefilled = [user("?"), {"role": "assistant", "content": "It is"}]
    with stage.sampler("Hi"), stage.open() as episode:
        llm = episode.openai().with_options(max_retries=0)
        for status, said, fields in [
            (422, "not in `tools`", {"tool_choice": "required"}),
            (422, "not in `tools`", forced(**ADD) | {"tool_choice": other}),
            (400, "uniqueItems", typed({"type": "array", "uniqueItems": True})),
            (400, "cannot be held", typed({"type": "integer", "minimum": 2, "maximum": 1})),
            (400, "cannot be held", typed({"$ref": "http://127.0.0.1:9/schema.json"})),
            (400, "cannot be held", forced(name="f", parameters={"properties": 3})),
            (400, "cannot continue", typed({}) | {"messages": prefilled, "stream": True}),
        ]:
            with pytest.raises(openai.APIStatusError, match=said) as refusal:
                llm.chat.completions.create(**{"model": "m", "messages": [user("?")]} | fields)
            assert refusal.value.status_code == status
        for said, fields in [
            ("tools.0", {"tools": [{"type": "web_search"}]}),
            ("an item must be", {"input": [{"type": "item_reference", "id": "a"}]}),
            ("conversation", {"conversation": "a"}),
        ]:
            with pytest.raises(openai.UnprocessableEntityError, match=said):
                llm.responses.create(**{"input": "?"} | fields)
        llm.responses.create(input="?")
        episode.finish(0)
        assert len(stage.stored()[0].episode.turns) == 1


class Halting(Engine):
    """It stops half-way through a reply, until the agent says that it has seen some."""

    seen = threading.Event()

    async def reply(self, prompt, seed, sampling, pictures, grammar, on_token):
        made = await super().reply(prompt, seed, sampling, pictures)
        for token in made.row.tokens[len(prompt) :][:40].tolist():
            on_token(token)
        while not self.seen.is_set():
            await asyncio.sleep(0.01)
        self.seen.clear()
        return made


WORDS = "Let me add these two."


@both_stores
def test_each_api_streams_text_while_the_reply_is_still_being_sampled(stage):
    reply = f"{THOUGHT}{WORDS} " + call("add", '{"a": 1}')
    with stage.sampler(reply, engine_class=Halting), stage.open() as episode:
        llm, asked = episode.openai(), {"model": "m", "timeout": 30}

        def read(stream, is_text):
            events = []
            for event in stream:
                if is_text(event) and not any(map(is_text, events)):
                    Halting.seen.set()
                events.append(event)
            return events

        tools = [{"type": "function", "function": ADD}]
        with llm.chat.completions.stream(**asked, messages=[user("a")], tools=tools) as stream:
            read(stream, lambda event: event.type == "content.delta")
            message = stream.get_final_completion().choices[0].message
        assert (message.content, message.tool_calls[0].function.name) == (THOUGHT + WORDS, "add")

        tools = [{"type": "function", **ADD}]
        stream = llm.responses.create(**asked, input="b", tools=tools, stream=True)
        events = read(stream, lambda event: event.type == "response.output_text.delta")
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type.endswith(".delta")]
        assert "".join(deltas) == f'Hm, é.{WORDS}{{"a": 1}}'
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output

        asked |= {"max_tokens": 200, "thinking": {"type": "adaptive"}, "messages": [user("c")]}
        tools = [{"name": "add", "input_schema": NUMBERS}]
        with claude(episode).messages.stream(**asked, tools=tools) as stream:
            read(stream, lambda event: event.type == "text")
            thought, words, use = stream.get_final_message().content
        assert (thought.thinking, words.text, use.input) == ("Hm, é.", WORDS, {"a": 1})
        episode.finish(1)
        assert trained_ids(stage.stored()[0]) == [[*ids(reply), EOS]] * 3


def test_a_stream_whose_sampler_died_fails_if_the_reply_changes_and_may_be_repeated(stage):
    def ask():
        create = episode.openai().chat.completions.create
        return create(model="m", messages=[user("?")], stream=True, timeout=30)

    with stage.sampler("First try", engine_class=Halting):
        episode = stage.open()
        stream = ask()
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    with stage.sampler("Second try"):
        with pytest.raises(openai.APIError, match="sampled again"):
            list(stream)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask()) == "Second try"
        episode.finish(1)
        assert trained_ids(stage.stored()[0]) == [[*ids("Second try"), EOS]]


def test_an_episode_that_is_taken_away_during_a_stream_ends_its_block_quietly(stage):
    with stage.sampler("Some words", engine_class=Halting), stage.open() as episode:
        asked = {"model": "m", "messages": [user("?")], "max_tokens": 99, "timeout": 30}
        for event in claude(episode).messages.create(**asked, stream=True):
            if event.type == "message_start":
                stage.client.cancel_task(stage.task_id)
        pytest.fail("the stream ended as if the reply were whole")
    assert query(stage.store, "SELECT * FROM trajectories") == []
