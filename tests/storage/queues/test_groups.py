"""Trajectories come back exactly as they were stored, and their text can be queried."""

import math
from dataclasses import replace

import numpy as np
import pytest
import sqlalchemy as sa

from rollbook_core.types import Episode, Opening, Row, Score, Span, ToolCall, Turn, Verdict
from rollbook_storage.queries import reports
from rollbook_storage.queues import sampling
from rollbook_storage.weights.keeping import Retention
from tests.support.records import AWKWARD, trajectory


def test_any_text_can_be_stored_and_reaches_the_rewarder_exactly(play):
    played = play(groups_per_step=len(AWKWARD))
    for assignment, text in zip(played.claim(), AWKWARD, strict=False):
        played.submit([assignment], completion=text)

    claimed = played.rewarder.claim(100).values()

    assert [group.records[0].trajectory.completion for group in claimed] == AWKWARD
    shown = played.query("SELECT completion FROM trajectories ORDER BY trajectory_id")[::2]
    assert [text for (text,) in shown] == ["", "a\ufffdb", "\ufffd", *AWKWARD[3:]]


def test_bulk_writes_store_awkward_values_as_single_ones_do(play):
    played = play(1, 0)
    played.submit(played.claim(), completion="a\0b\ud800 100% {é}\\")
    [(lease, group)] = played.rewarder.claim(1).items()
    scores = Score("f", "1", 1.0), Score("f", "1", math.inf, "x\0"), Score("g", "1", 2)
    played.rewarder.submit({lease: {each.id: Verdict(None, scores) for each in group.records}})
    assert played.query("SELECT DISTINCT completion, reward FROM trajectories") == [
        ("a\ufffdb\ufffd 100% {é}\\", None)
    ]
    assert played.query("SELECT DISTINCT function, value, error FROM scores ORDER BY 1") == [
        ("f", None, "x\ufffd"),
        ("g", 2.0, None),
    ]


def test_a_failed_transaction_leaves_nothing_of_its_bulk_writes(play, monkeypatch):
    played = play(1, 0)
    work, insert = played.claim(), sampling.insert_trajectories
    monkeypatch.setattr(sampling, "insert_trajectories", lambda *a: insert(*a) and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        played.submit(work)
    with played.run.read() as db:
        assert db.scalar(sa.text("SELECT count(*) FROM rb_payloads")) == 0


def test_a_trajectory_is_as_old_as_its_oldest_token(play):
    played = play(max_staleness=2)
    early, *others = played.claim()
    played.submit(others)
    played.score()
    played.store_advantages()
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
    rows = (Row(tokens[:4], (first,), Opening(3, tokens[:1])), Row(tokens, (second,)))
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


def test_runs_in_one_database_do_not_see_each_other(play):
    first, second = play(name="first"), play(name="second")
    first.submit(first.claim())
    assert second.rewarder.claim(100) == {}
    first.score()
    first.store_advantages()
    assert second.learner.next_batch() is None
    first.commit(checkpoint=True)
    second.step()
    second.restart_learner()
    second.learner.clean_up(Retention(1))

    assert first.query("SELECT run, step FROM steps") == [("first", 1)]
    first.run.blobs.require(first.version.files)
    assert len(list(reports.all_trajectories(first.run))) == 8
