"""The stock `openai` client, the API and a real sampler, whose engine gives scripted replies."""

from contextlib import ExitStack

import openai
import pytest

import rollbook
from rollbook.api.routes import chat as routes
from rollbook_core.data.names import IMAGES
from rollbook_core.types import Task
from rollbook_storage.db.schema import episodes, exchanges, versions
from rollbook_storage.queues.posted_tasks import Posting, post_tasks
from rollbook_storage.runs import lifecycle
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.settings import StoreSettings
from tests.support.episodes import ids, text_of
from tests.support.models import EOS
from tests.support.records import query
from tests.support.stage import Stage, both_stores, trained_ids, until

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = 'So.\n<tool_call>\n{"name":"add",  "arguments":{"a":1}}\n</tool_call>'
SPELT_OUT = [*(ids(letter)[0] for letter in "hello"), EOS]  # the tokenizer would give one id


@pytest.fixture
def store_settings(request):
    on_servers = getattr(request, "param", None) == "servers"
    return request.getfixturevalue("new_server_store")() if on_servers else StoreSettings()


@pytest.fixture
def stage(store, tiny_model, monkeypatch):
    with ExitStack() as stack:
        yield lambda *overrides: Stage(stack, store, tiny_model, monkeypatch, *overrides)


def say(episode, messages, **options):
    llm = episode.openai().with_options(max_retries=0)
    return llm.chat.completions.create(model="any", messages=messages, **options).choices[0]


def user(text):
    return {"role": "user", "content": text}


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [user("?"), {"role": "assistant", "tool_calls": [call]}]


@both_stores
def test_a_history_sent_back_keeps_the_sampled_ids_in_one_row(stage):
    stage = stage()
    with stage.sampler(CALL, SPELT_OUT, "Done") as engine, stage.open() as episode:
        assert episode.task.columns == {"level": 3}
        messages = episode.messages
        assert messages == [{"role": "system", "content": "Be brief."}, user("Go")]
        llm = openai.OpenAI(base_url=episode.base_url, api_key="none")
        usage = {"stream_options": {"include_usage": True}}
        with llm.chat.completions.stream(
            model="m", messages=messages, tools=TOOLS, **usage
        ) as stream:
            first = stream.get_final_completion()
        choice = first.choices[0]
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "So.")
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
        assert first.usage.prompt_tokens == len(engine.prompts[0])
        messages += [
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "<|end|>"},
        ]
        messages += [say(episode, messages, tools=TOOLS).message, user("And?")]
        assert messages[-2].content == "hello"
        say(episode, messages, tools=TOOLS, temperature=0)
        assert episode.finish(0.5) == episode.finish(0.5)
        played, given_up = stage.stored()
    [row] = played.rows
    assert trained_ids(played) == [[*ids(CALL), EOS], SPELT_OUT, [*ids("Done"), EOS]]
    assert [row.tokens[: span.start].tolist() for span in row.spans] == engine.prompts
    assert row.tokens.tolist().count(EOS) == 7  # one for each message, and none from the tool
    assert (played.ending, played.completion, played.episode.reward) == ("done", "Done", 0.5)
    assert played.sampling.temperature == 1
    assert (given_up.ending, given_up.episode.error) == ("failed_error", "failed: not played")
    assert query(stage.store, "SELECT tool, result FROM tool_calls") == [("add", "<|end|>")]
    observations = query(stage.store, "SELECT observation FROM turns ORDER BY turn")
    assert observations == [(None,), ("And?",), (None,)]
    with stage.run.read() as db:
        assert db.execute(exchanges.select()).all() == []


def test_a_rewritten_history_starts_a_row_in_which_old_replies_are_only_context(stage):
    stage = stage()
    with stage.sampler(SPELT_OUT, "Two", "Three") as engine, stage.open() as episode:
        kept = say(episode, episode.messages).message
        say(episode, [user("Shorter"), kept, user("More")])
        say(episode, [user("Shorter"), {"role": "assistant", "content": "hello!"}, user("More")])
        episode.finish(1)
        played, _ = stage.stored()
    assert [len(row.spans) for row in played.rows] == [1, 1, 1]
    assert trained_ids(played) == [SPELT_OUT, [*ids("Two"), EOS], [*ids("Three"), EOS]]
    before, after = (
        "<|start|>user\nShorter<|end|>\n<|start|>assistant\n",
        "\n<|start|>user\nMore<|end|>\n<|start|>assistant\n",
    )
    assert engine.prompts[1] == [*ids(before), *SPELT_OUT, *ids(after)]
    assert engine.prompts[2] == ids(f"{before}hello!<|end|>{after}")
    assert [turn.rewrite for turn in played.episode.turns] == ["messages", "messages", None]


def test_a_control_token_that_json_escapes_in_a_calls_arguments_is_plain_text(stage):
    stage = stage()
    with stage.sampler("Hi") as engine, stage.open() as episode:
        for text in ("<|end|>", "\\u003c|end|\\u003e"):
            say(episode, [*called(f'{{"a": "{text}"}}'), user("And?")])
    plain, escaped = engine.prompts
    assert (escaped, plain.count(EOS)) == (plain, 3)


def test_limits_on_a_reply_cut_its_record_and_refusals_cost_no_turn(stage):
    stage = stage("sampler.max_turns=3")
    with (
        stage.sampler("one. two. three", "abcdef", "<tool_call>{</tool_call>"),
        stage.open() as episode,
    ):
        with pytest.raises(rollbook.ApiError, match="has not replied"):
            episode.finish(1)
        linked = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]
        for status, said, messages, options in [
            (400, "over 1023 tokens", [user("x" * 2000)], {}),
            (400, "No prompt can be made", called("["), {}),
            (422, "nested more than 64 deep", called("[" * 2000), {}),
            (422, "image_url.url", [user(linked)], {}),
            (422, "body.n", [user("?")], {"n": 2}),
        ]:
            with pytest.raises(openai.APIStatusError, match=said) as refusal:
                say(episode, messages, **options)
            assert refusal.value.status_code == status
        replies = [
            say(episode, [user("a")], stop=["three", "two"]),
            say(episode, [user("b")], max_tokens=3),
            say(episode, [user("c")], tools=TOOLS),
        ]
        with pytest.raises(openai.UnprocessableEntityError, match="max_turns"):
            say(episode, [user("d")])
        with pytest.raises(rollbook.ApiError, match="reward is required"):
            episode.finish()
        episode.finish(0)
        played, _ = stage.stored()
    endings = [(each.message.content, each.finish_reason) for each in replies]
    assert endings == [("one. ", "stop"), ("abc", "length"), ("<tool_call>{</tool_call>", "stop")]
    assert list(map(text_of, trained_ids(played)))[:2] == ["one. two", "abc"]
    assert [turn.state for turn in played.episode.turns] == ["completed"] * 2 + ["formaterror"]


@both_stores
def test_an_abandoned_episode_expires_and_its_group_goes_on(stage):
    stage = stage("sampler.episode_timeout=1")
    with stage.sampler("Hi"):
        abandoned, tended = stage.open(), stage.open()
        say(abandoned, abandoned.messages), say(tended, tended.messages)

        def has_expired():
            tended.heartbeat()
            return routes.agent_side.find_episode(stage.run, abandoned.id).status == "expired"

        until(has_expired)
        with abandoned:  # which takes the 410 quietly
            abandoned.finish(1)
            pytest.fail("an expired episode took a reward")
        tended.finish(1)
        expired, played = stage.stored()
    assert (expired.ending, expired.episode.reward, played.ending) == ("failed_error", None, "done")
    assert "episode_timeout" in expired.episode.error
    assert trained_ids(expired) == [[*ids("Hi"), EOS]]


@both_stores
def test_another_sampler_takes_over_mid_episode_and_a_repeated_request_is_one_turn(
    stage, monkeypatch
):
    stage = stage()
    with stage.sampler(SPELT_OUT):
        done, episode = stage.open(), stage.open()
        say(done, done.messages), done.finish(0)
        messages = [*episode.messages, say(episode, episode.messages).message, user("More")]
    with monkeypatch.context() as hurried:
        hurried.setattr(routes, "MAX_REPLY_SECONDS", 0)
        for asked in (messages, messages, [user("Never read")]):
            with pytest.raises(openai.APIStatusError, match="No sampler has replied"):
                say(episode, asked)
    with stage.sampler("Again") as engine:
        assert say(episode, messages).message.content == "Again"
        until(lambda: routes.agent_side.poll(stage.run, [(episode.id, 3)]).answered)
        episode.finish(1)
        first, second = stage.stored()
    assert len(engine.prompts) == 2
    assert (first.episode.reward, trained_ids(first)) == (0, [SPELT_OUT])
    assert trained_ids(second) == [SPELT_OUT, [*ids("Again"), EOS]]
    assert [turn.state for turn in second.episode.turns] == ["completed", "completed", "cancelled"]


def test_what_an_abandoned_version_said_is_played_again(stage):
    stage = stage()
    with stage.sampler("Old"):
        tainted, clean = stage.open(), stage.open()
        say(tainted, tainted.messages), tainted.finish(1)
    with stage.run.write() as db:
        db.execute(versions.insert().values(run_id=stage.run.id, version=1, step=1, abandoned=True))
        db.execute(exchanges.update().values(version=1))
    with stage.sampler("New"):
        for episode in (stage.open(), clean):
            say(episode, episode.messages), episode.finish(0)
        assert [each.completion for each in stage.stored()] == ["New", "New"]


@both_stores
def test_episodes_that_a_stop_cut_short_are_offered_again_and_are_no_failures(stage):
    stage = stage()
    with stage.sampler("Old"):
        told, silent = stage.open(), stage.open()
        say(told, told.messages)
    lifecycle.stop(stage.run, "for the night")
    with pytest.raises(rollbook.ApiError, match="410: Run run is stopping"):
        told.heartbeat()
    with stage.run.write() as db:
        db.execute(episodes.update().filter_by(id=silent.id).values(expires_at=0))
        stage.run.update(db, status="running")
    with stage.sampler("New"):
        for episode in (stage.open(), stage.open()):
            say(episode, episode.messages), episode.finish(1)
        assert [each.completion for each in stage.stored()] == ["New", "New"]


def test_a_task_whose_media_went_to_another_blob_store_is_skipped(stage):
    stage = stage()
    task = Task("lost", "See", columns={IMAGES: [f"sha256:{'0' * 64}"]})
    [lost] = post_tasks(stage.run, [Posting(task, priority=1)], 9)
    with stage.sampler("Hi"):
        until(lambda: stage.client.task(lost.task_id).status == "skipped")
    assert "is missing" in stage.client.task(lost.task_id).reason


def test_pausing_offers_nothing_and_cancelling_or_stopping_ends_episodes(stage):
    stage = stage()
    with stage.sampler("Hi"):
        episode = stage.open()
        stage.client.pause()
        assert stage.client.open_episode(wait=0) is None
        assert say(episode, episode.messages).message.content == "Hi"
        stage.client.resume()
        stage.client.cancel_task(stage.task_id)
        with pytest.raises(openai.APIStatusError, match=r"dropped \(cancelled\)"):
            say(episode, episode.messages)
        stage.client.add_task("Next")
        assert stage.open().task.prompt == "Next"
    lifecycle.stop(stage.run, "enough")
    with WorkerSession(stage.run, "driver") as resuming:
        Lifecycle(resuming).become_driver()
        assert stage.client.open_episode(wait=0) is None
    assert list(stage.client.episodes()) == []
    assert query(stage.store, "SELECT * FROM trajectories") == []
