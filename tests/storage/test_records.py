from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.types import Episode, Row, Sampling, Span, Task, ToolCall, Turn, Unhinted
from rollbook_storage import trajectory_format
from rollbook_storage.queries import reports
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from tests.support.records import trajectory

AWKWARD = [
    "",
    "a\0b",
    "\ud83d",
    "'); DROP TABLE rb_runs; --",
    "%s :x ? \\",
    "🙂\u202e\r\n",
    "x" * 200_000,
]
ANY_TEXT = st.text(st.characters(exclude_categories=()))


@given(ANY_TEXT, st.lists(st.floats(max_value=0, width=32), min_size=1, max_size=9), st.booleans())
def test_a_trajectory_survives_its_payload_exactly(text, logprobs, with_top):
    count = len(logprobs)
    top = np.arange(count * 2).reshape(count, 2)
    spans = (
        Span(
            2, 7, np.array(logprobs, np.float32), "formaterror", *([top, -top] if with_top else [])
        ),
        Span(3 + count, 8, np.array([-0.5], np.float32), "dropped"),
    )
    row = Row(np.arange(150_000, 150_004 + count, dtype=np.int32), spans)
    settings = Sampling(9, 0.6, top_k=3, stop_token_ids=(2, 5))
    before = trajectory(rows=(row, row), completion=text, sampling=settings, seed=2**63 - 1)

    after = trajectory_format.decode(trajectory_format.encode(before))

    assert (after.completion, after.sampling, after.seed) == (text, settings, 2**63 - 1)
    for new in after.rows:
        np.testing.assert_array_equal(new.tokens, row.tokens)
        np.testing.assert_equal([vars(s) for s in new.spans], [vars(s) for s in spans])


def test_any_text_can_be_stored_and_reaches_the_rewarder_exactly(play):
    played = play(groups_per_step=len(AWKWARD))
    for assignment, text in zip(played.claim(), AWKWARD, strict=False):
        played.submit([assignment], completion=text)

    claimed = played.rewarder.claim(100).values()

    assert [group.records[0].trajectory.completion for group in claimed] == AWKWARD
    shown = played.query("SELECT completion FROM trajectories ORDER BY trajectory_id")[::2]
    assert [text for (text,) in shown] == ["", "a\ufffdb", "\ufffd", *AWKWARD[3:]]


def test_tasks_come_back_exactly_whatever_they_hold(play, store):
    tasks = [Task(text, text or "p", text, {text: [text, 1.5, None]}) for text in AWKWARD]
    tasks += [Task("chat", [{"role": "user", "content": "hi\0"}], 0), Task("none", "p")]
    add_dataset(store.ensure_run("run"), "train", "file", "digest", tasks, TaskOrder(None))
    assert [work.task for work in play(len(tasks), 0).claim()] == tasks


def test_a_data_set_is_stored_whole_or_not_at_all(play, store):
    def broken():
        yield from (Task(str(i), "p") for i in range(5000))
        raise OSError("unplugged")

    played = play(tasks=3)
    with pytest.raises(OSError, match="unplugged"):
        add_dataset(played.run, "eval", "file", "other", broken(), played.order)
    assert played.query("SELECT count(*) FROM tasks") == [(3,)]


def test_runs_in_one_database_do_not_see_each_other(play):
    first, second = play(name="first"), play(name="second")
    first.submit(first.claim())
    assert second.rewarder.claim(100) == {}
    first.score()
    first.settle()
    assert second.learner.next_batch() is None
    first.commit(checkpoint=True)
    second.step()
    second.restart_learner()
    second.learner.clean_up(1)

    assert first.query("SELECT run, step FROM steps") == [("first", 1)]
    first.run.blobs.require(first.version.files)
    assert len(list(reports.all_trajectories(first.run))) == 8


def test_a_trajectory_is_as_old_as_its_oldest_token(play):
    played = play(max_staleness=2)
    early, *others = played.claim()
    played.submit(others)
    played.score()
    played.settle()
    played.commit()
    one = trajectory().rows[0]
    spans = (Span(2, 0, np.zeros(1, np.float32)), Span(3, 1, np.zeros(1, np.float32)))
    played.submit([early], rows=(replace(one, spans=spans),))

    assert played.query(
        "SELECT DISTINCT policy_version, policy_step, prompt_tokens, completion_tokens "
        f"FROM trajectories WHERE group_id = {early.lease.group_id}"
    ) == [(0, 0, 2, 2)]


def test_episodes_come_back_exactly_and_their_turns_and_calls_can_be_queried(play):
    calls = tuple(ToolCall("id", text, "{}", text, "toolfailed", 0.5) for text in AWKWARD)
    episode = Episode((Turn("a\0", "toolfailed", calls, None, "discard_all"), Turn("b")), "7")
    first, second = (Span(3, 0, np.zeros(n, np.float32), turn=n) for n in (1, 2))
    tokens = np.arange(5, dtype=np.int32)
    rows = (Row(tokens[:4], (first,), Unhinted(3, tokens[:1])), Row(tokens, (second,)))
    stillborn = {"rows": (Row(tokens, ()),), "episode": Episode((), error="no engine")}
    played = play(groups_per_step=2)
    one, other = played.claim(2)
    played.submit([one], rows=rows, episode=episode, ending="answered")
    played.submit([other], ending="failed_error", **stillborn)

    found = next(iter(played.rewarder.claim(100).values())).records[0].trajectory

    assert found.episode == episode
    assert found.rows[0].as_trained().tokens.tolist() == [0, 3]
    assert played.query(
        "SELECT DISTINCT turns, final_answer, episode_error FROM trajectories ORDER BY 1"
    ) == [
        (0, None, "no engine"),
        (2, "7", None),
    ]
    turns = "SELECT DISTINCT turn, prompt_tokens, completion_tokens, completion, rewrite FROM turns"
    assert sorted(played.query(turns)) == [
        (1, 3, 1, "a\ufffd", "discard_all"),
        (2, 3, 2, "b", None),
    ]
    shown = played.query("SELECT result FROM tool_calls ORDER BY trajectory_id, position")
    assert [text for (text,) in shown[: len(calls)]] == ["", "a\ufffdb", "\ufffd", *AWKWARD[3:]]
