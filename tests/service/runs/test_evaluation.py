"""Named sets, pass@k, the best step and `rollbook eval`, on one real run."""

import re
import shutil
from math import comb
from pathlib import Path
from statistics import fmean

import pytest
from fastapi.testclient import TestClient
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rollbook.api.app import create_app
from rollbook.driver.eval_config import load_for_evaluation
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

# The step that sampled a held-out rollout decides most of its reward, so step 1 is the best.
PEAKED = """
def peaked(completions, trainer_state, **_):
    return [10.0 * (trainer_state.global_step == 1)] * len(completions)
"""
WORDS = [
    *("data.eval.a=a.jsonl", "data.eval.b=b.jsonl", "data.max_eval_tasks=4"),
    *("sampler.num_generations_eval=3", "rewards=[mine.py:letters, peak.py:peaked]"),
    *("rewarder.pass_thresholds.letters=0.2", "run.report_to=[tensorboard]", "model.use_peft=true"),
    *("learner.max_steps=3", "learner.eval_steps=1", "learner.groups_per_step=2"),
    *("learner.save_steps=2", "learner.save_total_limit=1", "learner.save_history_gib=0"),
    *("sampler.max_staleness=0", "run.dir=shared"),
]


def test_a_run_with_two_sets_from_training_to_scoring_its_best_step_apart(project, tiny_model):
    Path("peak.py").write_text(PEAKED)
    project.write_tasks("a.jsonl", [{"prompt": f"Q{i}"} for i in range(9)])
    project.write_tasks("b.jsonl", [{"prompt": each} for each in ("Q0", "Task 5")])

    def sql(query, folder="shared"):
        return project.sql(query, run=project.folder / folder)

    shown = project.train(*WORDS)

    assert "as they are also held out: 1" in shown
    assert "The best kept step is 1" in shown
    rollouts = sql(
        """SELECT e.step, eval_set, count(DISTINCT seed), sum(value >= 0.2) FROM evals e
           JOIN trajectories USING (eval_id) JOIN scores USING (trajectory_id)
           WHERE function = 'mine.py:letters' GROUP BY eval_id, task_id"""
    )
    assert [n for _, _, n, _ in rollouts] == [3] * 4 * (4 + 2)
    expected = {
        key: fmean(1 - comb(n - c, 2) / comb(n, 2) for *own, n, c in rollouts if (*own,) == key)
        for key in {row[:2] for row in rollouts}
    }
    found = sql("SELECT step, eval_set, value FROM eval_metrics WHERE name = 'pass@2'")
    assert {row[:2]: row[2] for row in found} == pytest.approx(expected)
    assert 0 < expected[3, "a"] < 1
    assert f"pass@2 {expected[3, 'a']:.3f} ±" in shown
    assert len(EventAccumulator("shared/tensorboard/toy").Reload().Tensors("eval/b/pass@3")) == 4
    with Store(StoreSettings(), project.folder / "shared") as store:
        client = TestClient(create_app(store), base_url="http://127.0.0.1")
        served = client.get("/v1/runs/toy/eval-metrics").json()
        last = served["sets"][0]["points"][-1]
        assert client.get(f"/v1/runs/toy/evals/{last['eval_id']}/metrics").json() == last["metrics"]
    assert served["best_step"] == 1
    assert last["metrics"]["pass@2"]["value"] == pytest.approx(expected[3, "a"])

    assert "the adapter of step 1" in project.run("export", "--dir", "shared", "--best", "best")
    assert "Step 1 has the best held-out reward" in Path("best/README.md").read_text()

    # The same weights give the same rollouts by each way of naming them, and the run is only read.
    everything = [f"SELECT * FROM {view}" for view in ("runs", "tasks", "evals", "scores")]
    record, replies = list(map(sql, everything)), "SELECT completion FROM trajectories"
    at_best = sql(f"{replies} JOIN evals USING (eval_id) WHERE step = 1 AND eval_set = 'b'")
    table = project.run("eval", "--model", "run:shared", "--best", "--data", "b.jsonl")
    assert re.search(rf"pass@2 +{expected[1, 'b']:.3f}", table)
    assert sorted(sql(replies, "runs/evals/eval-toy-1")) == sorted(at_best)
    project.run("eval", "toy.yaml", *WORDS, "model.name=best", "data.eval.a=null")
    assert sorted(sql(replies, "shared/evals/eval-best")) == sorted(at_best)
    assert list(map(sql, everything)) == record
    assert not Path("runs/evals/eval-toy-1/weights").exists()

    moved = shutil.copytree(tiny_model, "moved")
    assert not load_for_evaluation("toy.yaml", [*WORDS, f"model.name={moved}"])[1]
    config, is_apart = load_for_evaluation("toy.yaml", [*WORDS, "rewards.1=format"])
    assert (config.model.name, is_apart) == ("run:toy", True)
    project.run("verify", "--dir", "shared")
    other = load_for_evaluation(None, model="run:shared", rewards=["math"])[0]
    assert other.rewarder.pass_thresholds == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data eval.jsonl --reward math", "name a model with --model"),
        ("--model m --data eval.jsonl sampler.top_p=0.9", "name a reward"),
        ("toy.yaml --model m --step 2", "choose among a run's weights"),
        ("toy.yaml --model run:none", "neither a run"),
        ("toy.yaml --model ./missing", "missing"),
        ("toy.yaml --data a=eval.jsonl --data train.jsonl", "a name of its own"),
        ("toy.yaml --data a=eval.jsonl --data b=eval.jsonl", "a and b have the same tasks"),
        ("toy.yaml data.eval.a.path=a.jsonl", "the set a must name a task file"),
        ("toy.yaml sampler.num_generations_eval=2 sampler.eval_temperature=0", "all the same"),
        ("toy.yaml rewarder.pass_thresholds.letter=1", "must name one of mine.py:letters"),
    ],
)
def test_what_cannot_be_scored_is_refused_and_leaves_no_run(project, words, message):
    assert message in project.refusal("eval", *words.split())
    assert not list(project.folder.glob("runs/**/rollbook.db"))
