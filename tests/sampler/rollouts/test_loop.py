"""Endings, turn states and context resets, with replies written in advance."""

import asyncio
import json

import cloudpickle
import pytest
import yaml

from rollbook_core.plugins import scripts
from rollbook_sampler.rollouts.agent import loop
from tests.support.chat_server import scripted_chat
from tests.support.episodes import Scripted, call, ids, player, text_of
from tests.support.mcp_servers import server_file, wire_server

DONE = "<answer>7</answer>"


def states(trajectory):
    found = [turn.state for turn in trajectory.episode.turns]
    assert found == [turn[0].state for row in trajectory.rows for turn in row.turns]
    return found


def results(trajectory):
    return [each.result for turn in trajectory.episode.turns for each in turn.calls]


def test_an_episode_is_one_row_in_which_only_replies_are_sampled(play):
    first = "[add(a=3, b=4), echo(text='hi')]"
    made = play(engine := Scripted(first, "Thinking.", DONE))

    [row] = made.rows
    assert (made.ending, made.episode.final_answer, made.completion) == ("answered", "7", DONE)
    assert text_of(row.tokens).endswith(
        f"<|start|>user\nGo<|end|>\n<|start|>assistant\n{first}<|end|>\n"
        "<|start|>tool\n7<|end|>\n<|start|>tool\nhi<|end|>\n"
        f"<|start|>assistant\nThinking.<|end|>\n<|start|>assistant\n{DONE}<|end|>"
    )
    sampled = [text_of(row.tokens[span.start : span.stop]) for span in row.spans]
    assert sampled == [f"{text}<|end|>" for text in (first, "Thinking.", DONE)]
    assert engine.prompts == [row.tokens[: span.start].tolist() for span in row.spans]
    assert len(set(engine.seeds)) == 3


@pytest.mark.parametrize(
    ("reply", "schema", "answer"),
    [
        ("<answer>1</answer> <answer> 2 </answer> <answer>3", None, "2"),
        ("<think><answer>1</answer></think>so", None, None),
        ("<answer> </answer>", None, None),
        ("<answer>0</answer>", None, "0"),
        ("<answer>1</answer><answer> </answer>", None, None),
        ("\\fbox{3} \\boxed{1} \\boxed{\\frac{1}{2}}", "boxed", "\\frac{1}{2}"),
        ("\\fbox{3}", "boxed", "3"),
        ("\\boxed{3", "boxed", None),
        ("<answer>1</answer>", "boxed", None),
        ("<final>Po</final><answer>Nile</answer>", "final", "Po"),
    ],
)
def test_the_last_answer_after_the_reasoning_ends_the_episode(play, reply, schema, answer):
    made = play(Scripted(reply), columns={"answer_schema": schema}, max_turns=1)
    assert made.episode.final_answer == answer
    assert made.ending == ("answered" if answer else "turns_limit_error")


def test_calls_beside_an_answer_are_not_run(play):
    assert results(play(Scripted(f"{call('broken')} {DONE}"))) == []


def test_a_plain_reply_can_be_the_answer_unless_it_was_cut(play):
    engine = Scripted(call("add", a=1, b=1), ids("x" * 30), " It is 2. ")
    made = play(engine, end_on_plain_reply=True, max_new_tokens=24)
    assert states(made) == ["completed", "failed", "completed"]
    assert (made.ending, made.episode.final_answer) == ("answered", "It is 2.")
    assert not made.rows[0].spans[1].trained
    assert f"{'x' * 24}<|end|>\n<|start|>assistant\n" in text_of(made.rows[0].tokens)


def test_failed_calls_go_back_to_the_model_and_mark_their_turn(play, tmp_path):
    planted = tmp_path / "planted"
    replies = {
        call("broken"): "toolfailed",
        call("nowhere"): "toolfailed",
        call("add", a=1): "formaterror",
        f"[echo(text=open({str(planted)!r}, 'w').name)]": "formaterror",
        "[broken(), add(a=1]": "formaterror",
    }
    made = play(engine := Scripted(*replies, DONE))
    assert states(made) == [*replies.values(), "completed"]
    assert all(json.loads(text).keys() == {"error", "detail"} for text in results(made))
    assert "out of order" in text_of(engine.prompts[1])
    assert not planted.exists()


def test_a_tool_that_hangs_or_a_server_that_dies_costs_one_call(roomy_model, tmp_path):
    settings = {
        "mcp_servers": server_file(tmp_path, wire=wire_server()),
        "tool_connections": "shared",
        "tool_call_parser": "pythonic",
        "tool_timeout": 1,
    }

    async def scenario():
        async with player(roomy_model, **settings) as play:
            waiting = asyncio.create_task(play(Scripted(call("hang"), DONE)))
            meanwhile = await play(Scripted(call("count"), DONE))
            assert not waiting.done()
            return (
                meanwhile + await waiting + await play(Scripted(call("die"), call("count"), DONE))
            )

    meanwhile, late, lost = asyncio.run(scenario())
    assert (states(meanwhile), results(meanwhile)) == (["completed"] * 2, ["1"])
    assert states(late) == ["toolfailed", "completed"]
    assert "1 s" in results(late)[0]
    assert (states(lost), results(lost)[1]) == (["toolfailed", "completed", "completed"], "1")


def test_a_text_model_is_told_of_an_image(play):
    made = play(Scripted(call("picture"), DONE), tools=["picture"])
    assert results(made) == ["a cat\n[image: image/png]"]


def test_repeats_are_marked_and_can_end_the_episode(play):
    replies = ("Hm.", call("add", a=1, b=1), " Hm.\n", "Hm.")
    made = play(Scripted(*replies), repetition_early_stop_times=3)
    assert states(made) == ["completed", "completed", "repeaterror", "repeaterror"]
    assert made.ending == "repetition_error"
    endless = play(Scripted(*replies))
    assert (endless.ending, len(states(endless))) == ("turns_limit_error", 25)


def test_a_context_within_1024_tokens_of_its_limit_is_full(play):
    engine = Scripted(call("page", size=10), DONE)
    play(engine)
    room = 5000 - 1024 - len(engine.prompts[1]) + 10 - 2  # the size has two more digits
    for size, ending in ((room, "answered"), (room + 1, "length_limit_error")):
        made = play(Scripted(call("page", size=size), DONE), max_prompt_tokens=5000)
        assert made.ending == ending


@pytest.mark.parametrize(("left", "kept"), [(8, 8), (12, 10), (30, 15)])
def test_discarding_tools_keeps_the_oldest_messages(play, left, kept):
    replies = [call("echo", text=str(i)) for i in range(left - 3)] + [call("page", size=7000)]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go"}]
    engine = Scripted(*replies, DONE)
    made = play(engine, prompt=prompt, new_context="discard_all_tools", max_turns=40)

    before, after = made.rows
    context = text_of(engine.prompts[-1])
    assert context.count("<|start|>") - 1 == kept
    assert "<|start|>tool" not in context
    assert context.endswith(f"{replies[kept - 3]}<|end|>\n<|start|>assistant\n")
    assert [len(before.spans), len(after.spans)] == [len(replies), 1]
    assert [turn.rewrite for turn in made.episode.turns][-2:] == ["discard_all_tools", None]


def test_resets_do_not_restart_the_count_of_turns(play):
    replies = [call("page", size=7000 + i) for i in range(9)]
    made = play(Scripted(*replies), new_context="discard_all_tools", max_turns=3)
    assert made.ending == "turns_limit_error"
    assert [turn.rewrite for turn in made.episode.turns] == ["discard_all_tools"] * 2 + [None]


def test_a_reset_that_frees_too_little_ends_the_episode(play):
    made = play(Scripted("y" * 7200), new_context="discard_all_tools", max_new_tokens=7500)
    assert (made.ending, len(states(made))) == ("length_limit_error", 1)


@pytest.fixture
def browse(tmp_path):
    with scripted_chat() as server:
        models = [{"base_url": server.url, "model": "a", "api_key": "key"}]
        agent = {"models": models, "retry_delay": 0, "max_retries": 2, "browse_tools": ["page"]}
        server.config = tmp_path / "agent.yaml"
        server.config.write_text(yaml.safe_dump({"browse_agent": agent}))
        yield server


def test_repetition_can_reset_the_context_to_a_summary_that_is_never_trained(play, browse):
    browse.says("Tried 1 + 1 twice.<|end|>")
    made = play(
        engine := Scripted(call("add", a=1, b=1), call("add", a=1, b=1), DONE),
        agent_config_path=str(browse.config),
        new_context="discard_all",
        repetition_early_stop_times=2,
        enable_repetition_compress=True,
    )
    assert made.ending == "answered"
    assert "add(a=1, b=1)" in browse.prompts[0]
    opening = engine.prompts[0]
    assert engine.prompts[2][: len(opening)] == opening
    rest = engine.prompts[2][len(opening) :]
    assert text_of(rest) == "Tried 1 + 1 twice.<|end|><|end|>\n<|start|>assistant\n"
    assert rest.count(2) == 1
    assert [span.start for span in made.rows[1].spans] == [len(engine.prompts[2])]


def test_a_failed_summary_ends_a_reset_but_only_leaves_a_page_as_it_is(play, browse):
    browse.says((500, {}, "down"))
    made = play(
        Scripted(call("page", size=2500), call("page", size=5000), DONE),
        agent_config_path=str(browse.config),
        new_context="discard_all",
    )
    assert results(made) == ["x" * 2500, "x" * 5000]
    assert made.ending == "failed_error"
    assert "HTTP 500" in made.episode.error


def test_a_long_page_is_summarised_whole_before_the_cap_on_results_applies(play, browse):
    browse.says("All x.")
    engine = Scripted(call("page", size=30_000), DONE)
    made = play(engine, agent_config_path=str(browse.config), prompt="Which letter?")
    assert results(made) == ["All x."]
    assert "Which letter?" in browse.prompts[0]
    assert "x" * 30_000 in browse.prompts[0]


def test_generation_is_tried_seven_times(play, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_ATTEMPTS", 0)
    failure = RuntimeError("out of memory")
    assert play(Scripted(*[failure] * 6, DONE)).ending == "answered"
    made = play(engine := Scripted("Hm.", failure))
    assert (made.ending, len(engine.prompts), states(made)) == ("failed_error", 8, ["completed"])
    assert made.episode.error == "the engine failed 7 times: out of memory"
    assert play(Scripted(failure)).completion_tokens == 0


def test_tools_rewrite_the_history_or_the_tool_list_only_where_enabled(play):
    tools = ["add", "echo", "forget", "choose"]
    replies = ("Hm.", call("forget"), call("choose"), call("echo", text="a"), DONE)
    made = play(engine := Scripted(*replies), tools=tools, history_tools=["forget", "choose"])
    assert text_of(engine.prompts[2]).endswith(
        "Go<|end|>\n<|start|>assistant\n[forget()]<|end|>\n"
        "<|start|>user\n<|end|>Go on<|end|>\n<|start|>assistant\n"
    )
    assert "echo(text: str)" in text_of(engine.prompts[2])
    assert "echo(text: str)" not in text_of(engine.prompts[3])
    assert (len(made.rows), states(made)[3]) == (3, "toolfailed")
    assert len(play(Scripted(call("choose"), DONE), tools=tools).rows) == 1


def test_the_sampler_sees_a_hint_and_the_learner_does_not(play):
    def prompt(hint):
        return [{"role": "system", "content": f"Add.{hint}"}, {"role": "user", "content": "Go"}]

    replies = (call("add", a=1, b=1), DONE)
    hinted = play(Scripted(*replies), prompt=prompt("<EXPERIENCE>7"), remove_experience=True)
    [plain], trained = play(Scripted(*replies), prompt=prompt("")).rows, hinted.rows[0].as_trained()
    assert "<EXPERIENCE>7" in text_of(hinted.rows[0].tokens)
    assert trained.tokens.tolist() == plain.tokens.tolist()
    assert [span.start for span in trained.spans] == [span.start for span in plain.spans]


def test_an_environment_has_tools_steps_and_rewards(roomy_model, toys):
    async def scenario():
        settings = {"environment": f"{toys}:Counter", "tool_call_parser": "pythonic"}
        async with player(roomy_model, **settings, tool_connections="shared") as play:
            [made] = await play(engine, target=4)
            group = await play(other, size=3, target=1)
            return made, group, play.agent.environment.make.closed

    engine, other = Scripted("up", call("jump", by=2), DONE, "up"), Scripted("up")
    made, group, closed = asyncio.run(scenario())
    assert (made.ending, made.episode.reward) == ("done", 3 * 0.25 + 4)
    assert [turn.observation for turn in made.episode.turns] == ["At 1", None, "At 3", "At 4"]
    assert "Go\n\nReach 4. <|end|> " in text_of(engine.prompts[0])
    assert engine.prompts[0].count(2) == 2  # after the system's and the user's message
    assert other.prompts[0] == other.prompts[1] == other.prompts[2]
    assert [each.episode.reward for each in group] == [1.25] * 3
    assert closed == 4


SHOP = """
stock = {}

def count(item: str) -> int:
    return stock[item]

class Shop:
    cart = []

    def reset(self):
        self.cart.append("fig")
        stock["fig"] = stock.get("fig", 0) + len(self.cart)

    def leave(self) -> None: ...
"""


@pytest.mark.parametrize("is_a_script", [False, True])
def test_an_episodes_environment_and_tools_share_state_with_nobody_else(
    roomy_model, tmp_path, monkeypatch, is_a_script
):
    (file := tmp_path / "shop.py").write_text(SHOP)
    names = f"{file}:Shop", f"{file}:count"
    if is_a_script:
        exec(SHOP, script := {"__name__": "__main__"})
        pickled = cloudpickle.dumps({name: script[name.rpartition(":")[2]] for name in names})
        monkeypatch.setattr(
            scripts, "_current", scripts.Script(file, dict.fromkeys(names, pickled), ())
        )

    async def scenario():
        settings = {"environment": names[0], "tools": names[1:], "tool_call_parser": "pythonic"}
        async with player(roomy_model, **settings, max_turns=2) as play:
            return await play(Scripted(call("count", item="fig")), size=4)

    assert [each.episode.turns[0].calls[0].result for each in asyncio.run(scenario())] == ["1"] * 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("reset", "Faulty.reset raised OSError: no simulator"),
        ("shape", "Faulty.step returned 'just text', not (text, reward, done)"),
        ("nan", "Faulty.step gave the reward nan"),
        ("hang", "Faulty.step did not return in 0.5 s"),
    ],
)
def test_a_faulty_environment_ends_the_episode_with_its_cause(play, toys, fault, cause):
    settings = {"environment": f"{toys}:Faulty", "tool_timeout": 0.5}
    made = play(Scripted("a"), tools=(), columns={"fault": fault}, **settings)
    assert made.ending == "failed_error"
    assert cause in made.episode.error
    assert len(states(made)) == (fault != "reset")


def test_nothing_is_taken_from_reasoning_that_never_ends(play):
    replies = (f"<think>I end with {DONE}", f" <think>Maybe\n{call('broken')}\nNo", "So.")
    made = play(Scripted(*replies), max_turns=3)
    assert (made.ending, results(made)) == ("turns_limit_error", [])


def test_a_hint_is_cut_from_the_task_but_the_environments_text_stays(play, toys):
    prompt = [
        {"role": "system", "content": "Play."},
        {"role": "user", "content": "Go<EXPERIENCE>up"},
    ]
    settings = {"environment": f"{toys}:Counter", "remove_experience": True}
    made = play(Scripted("up"), prompt=prompt, columns={"target": 3}, **settings)
    assert "Go<EXPERIENCE>up\n\nReach 3." in text_of(made.rows[0].tokens)
    assert "Go\n\nReach 3." in text_of(made.rows[0].as_trained().tokens)
    assert states(made) == ["completed"] * 3  # a move may be repeated


def test_an_environment_keeps_one_thread_until_that_is_stuck(roomy_model, toys):
    class Asking:
        async def generate(self, prompt, seeds, sampling, pictures):
            turn = text_of(prompt).count("assistant") - 1
            replies = (call("query", sql="SELECT x FROM t"), call("stall"), DONE)
            return await Scripted(replies[turn]).generate(prompt, seeds, sampling, pictures)

    async def scenario():
        settings = {"tool_call_parser": "pythonic", "tool_timeout": 2}
        async with player(roomy_model, environment=f"{toys}:Database", **settings) as play:
            return await play(Asking(), size=16)

    for made in asyncio.run(scenario()):
        assert results(made)[0] == "7"
        assert (states(made)[1], made.ending, made.episode.reward) == ("toolfailed", "answered", 1)
