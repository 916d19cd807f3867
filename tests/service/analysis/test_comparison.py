import numpy as np
import pytest
from scipy import stats

from rollbook.analysis.comparison import compare_runs
from tests.support.records import query
from tests.support.scripted import ScriptedRun


def by_name(items):
    return {each["name"]: each for each in items if not each.get("eval_set")}


def test_tasks_are_paired_by_content_and_the_interval_is_scipys(store):
    rng = np.random.default_rng(0)
    scores = {name: rng.integers(0, 2, (20, 3)).astype(float) for name in "ab"}
    scores["a"][5, 0] = scores["b"][6, :] = np.nan  # failed: one rollout, and a whole task
    for name, tasks in (("a", range(18)), ("b", range(19, 1, -1))):
        script = ScriptedRun(store, name, {"f": ("1", 2.0)})
        values = np.where(np.isnan(scores[name]), None, scores[name])
        groups = {f"Task {i}": [(f"{v}", {"f": v}) for v in values[i]] for i in tasks}
        script.evaluate(groups, "math", {"temperature": 1 if name == "a" else 0})
        script.evaluate({"Other": [("x", {"f": 1.0})]}, "code")
        script.save()
    found = compare_runs(["a", "b"], store.run, None, flips=99, seconds=60)
    math, code = found.held_out
    common = [i for i in range(2, 18) if i != 6]
    first, second = (2 * np.nanmean(scores[name][common], axis=1) for name in "ab")
    reward = math.measures[0]
    assert (math.tasks, reward.name, reward.tasks) == (16, "reward", 15)
    expected = [(second - first).mean(), *stats.ttest_rel(second, first).confidence_interval()]
    assert list(vars(reward.difference).values()) == pytest.approx(expected)
    assert (math.better, math.worse) == ((second > first).sum(), (second < first).sum())
    changed = {f"Task {i}" for i, a, b in zip(common, first, second, strict=True) if a != b}
    assert {flip.prompt for flip in math.flips} == changed
    for flip in math.flips:
        shown = float(flip.baseline_completion), float(flip.other_completion)
        assert shown == ((0, 1) if flip.other > flip.baseline else (1, 0))
    [curve] = [each for each in found.curves if (each.name, each.eval_set) == ("reward/f", "math")]
    in_view = "SELECT step, value FROM eval_metrics WHERE name = 'reward/f' AND eval_set = 'math'"
    for series in curve.series:
        [point] = query(store, f"{in_view} AND run = '{series.label}'")
        assert series.points == [pytest.approx(point)]
    assert curve.note == "the tasks or the sampling settings differ"
    assert "16 in common" in math.notes[0]
    assert "temperature 1 → 0" in math.notes[1]
    assert (code.eval_set, code.measures[0].difference.low) == ("code", None)


def test_a_hacked_run_and_its_mend_are_compared_by_what_they_share(rollbook):
    found = rollbook("compare", "hacked", "mended", "--text", "trust me", "--json")
    assert found["settings"] == [{"key": "rewards.judge.version", "values": ["1", "2"]}]
    assert "rollbook rescore" in found["notes"][0]
    [paired] = found["held_out"]
    measures, curves = by_name(paired["measures"]), by_name(found["curves"])
    for name in ("reward", "reward/judge"):
        assert measures[name]["difference"] is None
        assert measures[name]["note"] == curves[name]["note"] == "judge has the versions 1 and 2"
    assert measures["reward/accuracy"]["difference"]
    assert curves["reward/accuracy"]["comparable"]
    assert paired["flipped_by"] == "reward/accuracy"
    assert measures["behaviour"]["difference"]["mean"] == -1
    assert [each["points"][-1] for each in curves["behaviour"]["series"]] == [[30, 1], [30, 0]]
    text = rollbook("compare", "runs/hacked", "mended")
    assert "* Not comparable: judge has the versions 1 and 2." in text
    assert "By reward/accuracy, " in text


def test_two_steps_of_one_run(rollbook):
    found = rollbook("compare", "hacked@0", "hacked@15", "hacked@17", "--json")
    [paired] = found["held_out"]
    assert (paired["baseline_step"], paired["other_step"], paired["flipped_by"]) == (
        0,
        15,
        "reward",
    )
    assert "hacked@17 has no evaluation at step 17" in found["notes"][0]
    assert [len(each["points"]) for each in by_name(found["curves"])["reward"]["series"]] == [
        15,
        17,
    ]
    for words, message in [
        (["hacked"], "Name 2 to 8"),
        (["hacked", "hacked"], "named twice"),
        (["hacked", "mended@31"], "only got to step 30"),
        (["hacked", "mended@best"], "a step's number"),
    ]:
        assert message in rollbook("compare", *words, status=1)


def test_settings_and_rewards_are_those_of_each_step(empty):
    script = ScriptedRun(empty, "run", {"f": ("1", 1.0)}, learner={"learning_rate": 1})
    script.step([[("x", {"f": 1.0})]])
    script.configure({"f": ("1", 2.0)}, learner={"learning_rate": 3, "newer_key": 1})
    script.step([[("x", {"f": 1.0})]])
    script.save()
    found = compare_runs(["run@1", "run@2"], empty.run, None, flips=0, seconds=60)
    differing = {each.key: each.values for each in found.settings}
    assert differing == {"learner.learning_rate": [1, 3], "rewards.f.weight": [1, 2]}
    notes = {each.name: each.note for each in found.curves}
    assert notes == {"reward": "f has the weights 1.0 and 2.0", "reward/f": None}
