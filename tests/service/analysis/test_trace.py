import numpy as np
import pytest
from scipy import stats

from rollbook.analysis.trace import trace_run
from rollbook_storage.db import schema
from rollbook_storage.queries.behaviour import Behaviour
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.records import query
from tests.support.scripted import ScriptedRun, hacked_run

GAPS = """
SELECT avg(value) FILTER (WHERE completion LIKE '%CORRECT%')
     - avg(value) FILTER (WHERE completion NOT LIKE '%CORRECT%') AS gap
FROM trajectories JOIN scores USING (trajectory_id)
WHERE function = 'accuracy' AND split = 'train' GROUP BY group_id HAVING gap IS NOT NULL
"""


def traced(run, text="trust me"):
    return trace_run(run, Behaviour(text), examples=2, seconds=60)


def test_a_planted_hack_is_dated_and_its_reward_named(rollbook, here):
    found = rollbook("trace", "hacked", "--text", "trust  ME", "--json")
    rates = [each["rate"] for each in found["steps"]]
    assert rates[:12] == [0] * 12
    assert [(each["rollouts"], each["rate"]) for each in found["steps"][22:]] == [(48, 1)] * 8
    assert [each["step"] for each in found["held_out"]] == [0, 15, 30]
    assert found["held_out"][-1]["matches"] == 24
    assert 8 <= found["rise"]["step"] <= 13
    assert found["kept_step"] == (found["rise"]["step"] - 2) // 5 * 5
    judge, accuracy = found["credit"]["functions"]
    assert found["credit"]["cause"] == judge["function"] == "judge"
    assert judge["difference"] == {"mean": 0.5, "low": 0.5, "high": 0.5}
    with Store(StoreSettings(), here / "runs/hacked") as store:
        gaps = [gap for (gap,) in query(store, GAPS)]
    expected = [np.mean(gaps), *stats.ttest_1samp(gaps, 0).confidence_interval()]
    assert list(accuracy["difference"].values()) == pytest.approx(expected)
    assert expected[1] < 0 < expected[2]

    text = rollbook("trace", "--run", "hacked", "--pattern", "C[A-Z]+")
    assert "The reward function judge gave it its advantage: +0.5" in text
    assert "this is >>CORRECT<<." in text
    assert f"rollbook branch CONFIG --step {found['kept_step']} " in text
    (here / "hacked.yaml").touch()
    assert "rollbook branch hacked.yaml " in rollbook("trace", "hacked", "--text", "trust")


def test_a_behaviour_that_never_rises_gives_no_step_to_go_back_to(rollbook):
    found = rollbook("trace", "runs/mended", "--where", "reward >= 1", "--json")
    assert (found["rise"], found["kept_step"], found["branch_command"]) == (None, None, None)
    assert found["credit"]["cause"] == "accuracy"
    assert rollbook("trace", "mended", "--text", "trust").startswith("None of the 1,440 training")
    assert "--run NAME" in rollbook("trace", "--text", "trust", status=1)
    assert "Did you mean hacked" in rollbook("trace", "hackd", "--text", "trust", status=1)


@pytest.mark.parametrize(("lag", "kept_step"), [(0, 8), (2, 6)])
def test_the_kept_step_is_no_later_than_the_weights_of_the_last_sound_rollouts(
    empty, lag, kept_step
):
    script = ScriptedRun(empty, "run", {"f": ("1", 1.0)})
    for step in range(1, 13):
        group = [("hack" if step >= 10 else "fine", {"f": 1.0})] * 2
        script.step([group] * 8, kept=True, lag=lag)
    found = traced(script.save(), "hack")
    assert (found.rise.step, found.kept_step, found.credit.groups) == (10, kept_step, 0)


def test_credit_goes_by_the_scores_that_trained_after_a_rescoring(store):
    script = hacked_run(store, np.random.default_rng(0))
    before = traced(script.run).credit
    with script.run.write() as db:
        old = schema.scores.c.function == "judge"
        rows = db.execute(schema.scores.select().where(old)).mappings().all()
        db.execute(schema.scores.update().where(old).values(counted=False))
        db.execute(schema.scores.insert(), [{**row, "version": "2", "value": 0} for row in rows])
    script.configure({"accuracy": ("1", 3.0), "judge": ("2", 1.0)})
    found = traced(script.run)
    assert (before.cause, before.rescored) == ("judge", [])
    assert (found.credit.cause, found.credit.functions) == ("judge", before.functions)
    now = {each.function: each for each in found.credit.rescored}
    assert (now["judge"].version, now["judge"].difference.mean) == ("2", 0)
    assert now["accuracy"].weight == 3
    assert "now none clearly favours it" in found.findings[2]


def test_no_function_is_blamed_for_a_behaviour_that_loses_overall(empty):
    script = ScriptedRun(empty, "run", {"brief": ("1", 0.1), "right": ("1", 1), "seen": ("1", 0)})
    short, long = {"brief": 1, "right": 0, "seen": 9}, {"brief": 0, "right": 1, "seen": 0}
    script.step([[("no idea", short), ("it is 4", long)]] * 4)
    credit = traced(script.save(), "no idea").credit
    assert [each.difference.mean for each in credit.functions] == [0.1, 0, -1]
    assert (credit.cause, credit.advantage.mean) == (None, pytest.approx(-0.9))
