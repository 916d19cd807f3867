"""An episode that hits a limit never gets more than one that answered."""

from dataclasses import replace

from rollbook_core.types import Episode, Turn
from rollbook_rewarder.rescore import rescore
from rollbook_rewarder.reward import Request
from rollbook_storage.db import schema
from tests.rewarder.support import (
    SETTINGS,
    entries,
    running_rewarders,
    sampled_run,
    scorer_of,
    sql,
    statuses,
    stored_rewards,
    task_of,
    trajectory,
    until,
)

LIMIT = "turns_limit_error"


def episode(ending, reward=None, seed=0):
    return replace(trajectory("", seed), ending=ending, episode=Episode((Turn(""),), reward=reward))


def test_a_limit_is_capped_by_the_worst_answer_of_its_group():
    def rewards(*members, **more):
        found = scorer.score(Request(task_of(), [""] * len(members), episodes=members, **more))
        return [verdict.reward for verdict in found]

    with scorer_of("environment") as scorer:
        answers = episode("answered", -1.0), episode("done", 2.0)
        limits = episode(LIMIT), episode("repetition_error", 0.5), episode(LIMIT, -3.0)
        assert rewards(*answers, *limits, episode("failed_error")) == [-1, 2, -1, -1, -3, None]
        assert rewards(answers[1], *limits) == [2, 0, 0.5, -3]
        assert rewards(answers[0], limits[0], to_score=[1], stored_rewards=[-1.0, None]) == [-1]


def test_an_environments_reward_is_split_by_turn_with_the_rest_on_the_last():
    turns = Turn("", reward=0.5), Turn(""), Turn("")
    played = replace(episode("done"), episode=Episode(turns, reward=2.5))
    with scorer_of("environment") as scorer:
        [verdict] = scorer.score(Request(task_of(), [""], episodes=[played]))
    assert (verdict.reward, verdict.scores[0].by_turn) == (2.5, [0.5, None, 2])


def test_a_function_may_give_an_episode_one_value_for_each_turn(write):
    file = write("import numpy\ndef paid(completion): return eval(completion)\n", "turns.py")
    found = {
        "[1, 2]": 3,
        "numpy.array([0.5, 1])": 1.5,
        "[None, True]": 1,
        "4": 4,
        "[1, 2, 3]": "returned 3 scores for 2 turns",
        "[1, numpy.nan]": "returned [1, nan], not a number",
        "[1, '2']": "returned [1, '2'], not a number",
    }
    played = [replace(episode("done"), episode=Episode((Turn(""), Turn(""))))] * len(found)
    with scorer_of(f"{file}:paid") as scorer:
        verdicts = scorer.score(Request(task_of(), list(found), episodes=played))
        [single] = scorer.score(Request(task_of(), ["[1, 2]"]))
    assert [each.scores[0].message or each.reward for each in verdicts] == list(found.values())
    assert verdicts[0].scores[0].by_turn == [1, 2]
    assert "Only an episode takes one for each turn" in single.scores[0].message


def test_an_evaluation_with_other_settings_caps_only_its_own_episodes(store):
    members = episode(LIMIT), episode("answered", -9.0)
    run = sampled_run(store, [(task_of(prompt=f"{n}?"), [each]) for n, each in enumerate(members)])
    with run.change() as db:
        new = schema.evals.insert().values(run_id=run.id, dataset_id=1, version=0)
        for turns in (2, 9):
            db.execute(new.values(settings={"max_turns": turns}))
    sql(run, "UPDATE rb_groups SET eval_id = id")
    with running_rewarders(run, "environment"):
        until(lambda: set(statuses(run)) == {"evaluated"})
    assert stored_rewards(run) == [0, -9]


def test_held_out_episodes_at_a_limit_never_raise_the_mean_even_after_rescoring(store):
    members = episode(LIMIT), episode(LIMIT, 0.5), episode("answered", -1.0)
    run = sampled_run(store, [(task_of(prompt=f"{n}?"), [each]) for n, each in enumerate(members)])
    with run.change() as db:
        for version in (0, 1):
            db.execute(schema.evals.insert().values(run_id=run.id, dataset_id=1, version=version))
    sql(run, "UPDATE rb_groups SET eval_id = CASE WHEN id = 1 THEN 1 ELSE 2 END")
    with running_rewarders(run, "environment", max_groups=1):
        until(lambda: set(statuses(run)) == {"evaluated"})
    assert stored_rewards(run) == [-1, -1, -1]
    rescore(run, entries({"name": "environment", "weight": 2}), SETTINGS)
    assert stored_rewards(run) == [-2, -2, -2]
    assert (
        sql(run, "SELECT value FROM rb_scores WHERE function = 'ending' AND counted") == [(-2,)] * 2
    )
