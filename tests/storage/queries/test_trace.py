import time
from contextlib import ExitStack

import pytest

from rollbook_core.errors import DataError
from rollbook_storage.queries.behaviour import Behaviour
from rollbook_storage.queries.conditions import TimeLimit
from rollbook_storage.queries.trace import count_behaviour
from tests.support.chats import chat_run
from tests.support.scripted import ScriptedRun

TEXTS = ["Über  alles\nja", "100% \\boxed{4}", "a" * 5000 + "!", "x_y", "it's 🙂"]


def found(run, seconds=60, **parts):
    """Return the places of the matches among the run's rollouts."""
    [everything] = count_behaviour(run, Behaviour(pattern="^"), [], TimeLimit(60))
    [group] = count_behaviour(run, Behaviour(**parts), [], TimeLimit(seconds))
    return sorted(sorted(everything.matches).index(each) for each in group.matches)


@pytest.fixture
def run(store):
    for name in ("other", "run"):
        script = ScriptedRun(store, name, {"f": ("1", 1.0)})
        script.step([[(text, {"f": float(place)}) for place, text in enumerate(TEXTS)]])
        script.save()
    return script.run


def test_texts_patterns_and_conditions_mean_the_same_on_both_databases(run):
    for parts, places in [
        ({"text": "über ALLES ja"}, [0]),
        ({"text": "% \\boxed{"}, [1]),
        ({"text": "_"}, [3]),
        ({"pattern": r"\bja$|'s \S\z"}, [0, 4]),
        ({"pattern": "über"}, []),
        ({"pattern": "^(a+)+$"}, []),  # a backtracking engine would never end
        ({"where": "reward > 2 -- a comment"}, [3, 4]),
        ({"where": "completion LIKE '%X\\_%' ESCAPE '\\' OR ending = ':stop'"}, [3]),
        ({"where": "reward < 4", "text": "a", "pattern": "^[^a]"}, [0]),
        (
            {"where": "reward > (SELECT avg(value) FROM scores JOIN trajectories USING (run))"},
            [3, 4],
        ),
        ({"where": "5 = (SELECT count(*) FROM trajectories) AND reward = 1"}, [1]),
    ]:
        assert found(run, **parts) == places, parts


@pytest.mark.parametrize("store", ["servers"], indirect=True)
def test_a_condition_reads_only_the_views_and_changes_nothing(run):
    for condition, message in [
        ("rewrd > 1", "Did you mean reward"),
        ("EXISTS (SELECT 1 FROM rb_runs)", "no such table"),
        ("EXISTS (SELECT 1 FROM runs)", "no such table"),
        ("pg_backend_pid() > 0", "no such function"),
        ("EXISTS (SELECT 1 FROM pragma_database_list)", "not authorized"),
        ("1; DELETE FROM trajectories", "one statement"),
        ("0) UNION SELECT (1", "syntax error"),
        ("1 UNION SELECT 1", "syntax error"),
    ]:
        with pytest.raises(DataError, match=message):
            found(run, where=condition)
    assert len(found(run, where="1")) == len(TEXTS)


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
def test_a_search_ends_at_its_time_limit(run):
    endless = "(WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n)"
    began = time.monotonic()
    for seconds, parts in ((0.2, {"where": endless}), (1e-9, {"text": "a"})):
        with pytest.raises(DataError, match="did not end within"):
            found(run, seconds, **parts)
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "Say what to look for"),
        ({"text": "\n"}, "blank"),
        ({"pattern": "a(?=b)"}, "no look-around"),
        ({"pattern": r"\C"}, "half of a character"),
        ({"pattern": "(a"}, "missing"),
        ({"pattern": "(?:[)]?b?c?d?){1000}"}, "too slow"),
    ],
)
def test_a_bad_behaviour_is_refused(parts, message):
    with pytest.raises(DataError, match=message):
        Behaviour(**parts)


def test_every_turn_counts_but_not_what_the_policy_was_shown(store):
    with ExitStack() as stack:
        played = chat_run(stack, store)
        played.step()

    def matches(text):
        counts = count_behaviour(played.run, Behaviour(text), [], TimeLimit(60))
        return sum(len(each.matches) for each in counts)

    with played.run.write() as db:  # as if that turn had been the first of two
        db.exec_driver_sql("UPDATE rb_trajectories SET turns = 2")
    assert [matches(text) for text in ("lookup()", "needle", "the door", "Be brief")] == [
        1,
        0,
        0,
        0,
    ]


def test_a_group_counts_once_at_its_first_surviving_step(play):
    played = play(2, 1, 100, 2)  # each group is trained on twice
    played.step(checkpoint=True)
    played.step()
    played.step()

    def by_step():
        counts = count_behaviour(played.run, Behaviour("text"), [], TimeLimit(60))
        return [(each.step, len(each.matches)) for each in counts]

    assert by_step() == [(1, 2), (1, 2), (3, 2), (3, 2)]
    played.restart_learner()
    assert by_step() == [(1, 2), (1, 2)]
