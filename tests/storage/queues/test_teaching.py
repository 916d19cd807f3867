"""Teachers' scores, and rewards and advantages by turn, on their way through the store."""

from dataclasses import replace

import numpy as np
import pytest

from rollbook_core.types import Episode, Row, Score, Span, Turn, Verdict
from rollbook_storage.queues.groups import Term
from rollbook_storage.queues.teaching import TeachingQueue, teach_again

STATUSES = "SELECT DISTINCT status FROM trajectories"


@pytest.fixture
def played(play):
    started = play(2, 0)
    started.add_teacher()
    started.submit(started.claim(), reply=(7, 8, 9))
    started.score()
    return started


def test_the_learner_waits_for_the_teacher_and_gets_its_exact_numbers(played):
    assert played.learner.scored_groups() == []
    played.teach()
    played.store_advantages()
    tokens = played.learner.next_batch()[1].records[1].teacher.tokens
    np.testing.assert_array_equal(tokens.logprobs, np.float32([0, -1, -2]) / 3)
    np.testing.assert_array_equal(tokens.top_ids, [[0, 1], [2, 3], [4, 5]])
    np.testing.assert_array_equal(tokens.top_logprobs.T, [tokens.logprobs / 2, [-np.inf] * 3])
    [found] = played.query("SELECT DISTINCT teacher, version, logprob, kl FROM teacher_scores")
    assert found == ("big", "1", pytest.approx(-1), pytest.approx(-2 / 3))


def test_a_lost_teachers_groups_go_to_the_next_and_its_late_scores_are_refused(played):
    lost = TeachingQueue(played.new_session("teacher"))
    held = lost.claim(9)
    assert played.teach() == set()
    played.expire(played.latest)
    assert len(played.teach()) == 2
    played.teacher = lost
    assert played.teach(held, "late") == set()
    assert played.query("SELECT version, count(*) FROM teacher_scores GROUP BY 1") == [("1", 4)]


def test_a_rollback_keeps_the_scores_and_another_teacher_leaves_them_uncounted(played):
    played.teach()
    played.store_advantages()
    played.commit()
    played.restart_learner()
    claimed = played.teacher.claim(9)
    assert {r.teacher.version for g in claimed.values() for r in g.records} == {"1"}
    played.teacher.submit(dict.fromkeys(claimed, ()))
    played.store_advantages()
    assert played.query(STATUSES) == [("ready",)]

    teach_again(played.run, ["2"])
    assert played.learner.next_batch() is None
    played.teach(version="2")
    counted = "SELECT DISTINCT version, counted FROM teacher_scores ORDER BY 1"
    assert played.query(counted) == [("1", 0), ("2", 1)]


def test_rewards_and_advantages_by_turn(play):
    played = play(1, 0)
    spans = tuple(Span(2 * turn, 0, np.zeros(1, np.float32), turn=turn) for turn in (1, 2))
    rows = (Row(np.arange(5), spans),)
    played.submit(played.claim(), rows=rows, episode=Episode((Turn("a", reward=0.5), Turn("b"))))
    [(lease, group)] = played.rewarder.claim(9).items()
    verdict = Verdict(1, (Score("f", "1", 0.5, by_turn=[0.5, None]), Score("shown", "1", 9)))
    played.rewarder.submit({lease: {record.id: verdict for record in group.records}})

    [group] = played.learner.scored_groups({"f": 2, "shown": 0})
    first, second = (replace(record, advantage=3) for record in group.records)
    assert first.terms == [Term("f", 2, 0.5, [0.5, None])]
    records = [replace(first, turn_advantages=[1, -2]), second]
    played.learner.store_advantages([replace(group, records=records)])

    assert [r.turn_advantages for r in played.learner.next_batch()[0].records] == [[1, -2], None]
    turns = played.query("SELECT reward, advantage FROM turns ORDER BY trajectory_id, turn")
    assert turns == [(0.5, 1), (None, -2), (0.5, 3), (None, 3)]
