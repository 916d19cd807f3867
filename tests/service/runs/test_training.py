"""Whole runs of a tiny model, through the command line."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import rollbook
from rollbook.output.terminal import printable
from rollbook_core.types import Sampling
from tests.support import local_workers
from tests.support.models import load, make_model, make_tokenizer, reference_chosen
from tests.support.servers import on_store

LORA = "model.use_peft=true"
STATES = "SELECT DISTINCT status, reason FROM trajectories WHERE split = 'train' ORDER BY 1, 2"
TRAINED_TASKS = """SELECT t.key, count(DISTINCT j.group_id) FROM trajectories j
                   JOIN tasks t USING (task_id) WHERE j.trained_count > 0 GROUP BY t.key"""


def exported(project, *words):
    project.run("export", "rollouts.jsonl", *words)
    return [
        json.loads(line) for line in (project.folder / "rollouts.jsonl").read_text().splitlines()
    ]


def test_a_model_learns_on_either_store_and_every_rollout_is_accounted_for(project, store_settings):
    shown = project.train(
        *on_store(store_settings),
        "learner.max_steps=12",
        "learner.eval_steps=6",
        "sampler.replicas=2",
        "rewards=[mine.py:letters, {name: 'mine.py:constant', label: one, weight: 0}]",
    )

    def sql(query):
        return project.sql(query, url=store_settings.database_url)

    [(mean,)] = sql("SELECT reward FROM steps WHERE step = 1")
    [(completion, reward)] = sql(
        "SELECT completion, reward FROM trajectories WHERE trained_step = 1 "
        "ORDER BY advantage DESC, trajectory_id LIMIT 1"
    )
    assert f" left\n  mine.py:letters {mean:.3f}  one 1.000\n  > Task " in shown
    assert f"\n  {printable(completion)}  [reward {reward:.3f}]\n" in shown
    evals = sql("SELECT step, reward, tasks FROM evals ORDER BY step")
    assert [(step, tasks) for step, _, tasks in evals] == [(0, 48), (6, 48), (12, 48)]
    assert evals[-1][1] > evals[0][1] + 0.2
    assert f"{evals[0][1]:.3f} before, {evals[-1][1]:.3f} after" in shown
    assert sql("SELECT status, step FROM runs") == [("finished", 12)]
    [(count, gap, staleness)] = sql(
        "SELECT count(logprob_gap), max(logprob_gap), max(max_staleness) FROM steps"
    )
    assert (count, gap < 1e-4, staleness in (1, 2)) == (12, True, True)
    assert {status for status, reason in sql(STATES) if reason is None} == {"trained"}
    assert sql(
        "SELECT DISTINCT count(DISTINCT group_id) FROM trajectories "
        "WHERE trained_count = 1 GROUP BY trained_step"
    ) == [(3,)]
    assert sql("SELECT step, trained_tokens FROM steps ORDER BY 1") == sql(
        "SELECT trained_step, sum(completion_tokens) FROM trajectories "
        "WHERE trained_count = 1 GROUP BY 1 ORDER BY 1"
    )
    assert sql("SELECT max(trained_step - 1 - policy_step) FROM trajectories") == [(staleness,)]
    assert sql("SELECT DISTINCT status, trained_count FROM trajectories WHERE split = 'eval'") == [
        ("evaluated", 0)
    ]
    if url := store_settings.database_url:
        assert url.split(":")[2].split("@")[0] not in shown + str(sql("SELECT * FROM runs"))
        assert "--blob-url" in project.refusal("export", "model", "--url", url)
        project.run("export", "model", "--url", url, "--blob-url", store_settings.blob_url)


def test_stored_ids_log_probs_and_versions_are_what_the_exported_models_give(project, tiny_model):
    project.train(
        "sampler.temperature=0.6",
        "sampler.top_p=0.8",
        "sampler.top_logprobs=2",
        "sampler.max_new_tokens=40",
        "sampler.update_in_flight=true",
        "sampler.max_concurrent_rollouts=16",
        "learner.groups_per_step=1",
        "learner.save_steps=1",
        "learner.save_total_limit=9",
        "data.eval=null",
    )
    models = {0: load(tiny_model)}
    for step in (1, 2, 3):
        project.run("export", f"step-{step}", "--step", step)
        models[step] = load(project.folder / f"step-{step}")

    gaps, versions, respelt = [], set(), 0
    for line in exported(project):
        [row], settings = line["rows"], line["sampling"] | {"stop_token_ids": ()}
        reply = row["tokens"][line["prompt_tokens"] :]
        respelt += make_tokenizer().encode(line["completion"]) != reply
        assert len(reply) == line["completion_tokens"] <= 40
        for span in row["spans"]:
            tokens = row["tokens"][: span["start"] + len(span["logprobs"])]
            with torch.no_grad():
                expected = reference_chosen(
                    models[span["version"]], tokens, span["start"], Sampling(**settings)
                )
            gaps += np.abs(expected.numpy() - span["logprobs"]).tolist()
            versions.add(span["version"])
            assert len(span["top_ids"][0]) == 2
    assert np.quantile(gaps, 0.99) < 1e-4
    assert len(versions) > 1
    assert respelt > 0, "some ids must differ from those of their text, or this proves little"


def test_after_the_learner_dies_between_checkpoints_each_task_is_trained_once(project, monkeypatch):
    settings = [
        "learner.max_steps=7",
        "learner.save_steps=3",
        "data.shuffle=false",
        "data.eval=null",
        "objective.drop_zero_advantage=false",
    ]
    local_workers.install(monkeypatch, local_workers.kill_the_learner_after_step_five)
    message = project.refusal("train", "toy.yaml", *settings, "run.max_restarts=0")
    assert "The learner is lost" in message
    assert project.sql("SELECT status, step FROM runs") == [("failed", 5)]

    local_workers.install(monkeypatch)
    shown = project.train(*settings)

    assert "checkpoint of step 3. Steps 4 to 5" in shown
    assert project.sql("SELECT policy_version FROM steps ORDER BY step") == [
        (v,) for v in (1, 2, 3, 6, 7, 8, 9)
    ]
    assert sorted((int(key), uses) for key, uses in project.sql(TRAINED_TASKS)) == [
        (i, 1) for i in range(1, 22)
    ]
    assert project.value("SELECT max(max_staleness) FROM steps") <= 2


def test_a_finished_run_is_left_alone_and_can_be_extended(project, trained):
    trained(LORA)
    before = project.sql("SELECT * FROM trajectories")
    assert "Training ended at step 4" in project.train(LORA)
    assert project.sql("SELECT * FROM trajectories") == before

    result = rollbook.train("toy.yaml", [LORA, "learner.max_steps=6"])

    evals = project.sql("SELECT step, reward FROM evals ORDER BY step")
    assert [step for step, _ in evals] == [0, 4, 6]
    assert (result.finished, result.step, result.reward) == (True, 6, evals[-1][1])


def test_a_config_that_contradicts_the_run_is_refused_and_harms_nothing(project, trained):
    trained()
    other = make_model(project.folder / "other", seed=1)
    views = ("runs", "tasks", "trajectories", "steps", "evals")
    before = [project.sql(f"SELECT * FROM {view}") for view in views]
    for change, way in {
        f"model.name={other}": "run.name=toy-2\n",
        "data.train=eval.jsonl": """'data.train=["train.jsonl", "eval.jsonl"]'""",
        "run.seed=1": "run.name=toy-2 run.parent=toy run.parent_step=4\n",
        LORA: "run.name=toy-2 model.name=run:toy@4",
        "rewards=exact_match": "rollbook rescore toy.yaml learner.max_steps=5 rewards=exact_match",
        "objective.loss=GSPO": "toy.yaml learner.max_steps=5 objective.loss=GSPO run.name",
    }.items():
        message = project.refusal("train", "toy.yaml", "learner.max_steps=5", change)
        cause, _, ways = message.partition("\n")
        assert change.split("=")[0] in cause
        assert "contradicts" in cause
        assert way in ways
    assert "parent_step=4 learner.max_steps=8" in project.refusal("train", "toy.yaml", "run.seed=1")
    assert "is missing" in project.refusal("train", "toy.yaml", "store.blob_url=elsewhere")
    assert [project.sql(f"SELECT * FROM {view}") for view in views] == before


def test_a_run_goes_on_with_more_tasks_and_another_reward_by_the_commands_it_names(
    project, trained
):
    trained()
    project.write_tasks("more.jsonl", [{"prompt": f"More {i}"} for i in range(600)])
    rewards = "rewards=[{name: 'mine.py:letters', weight: 2}, 'mine.py:constant']"
    before = project.sql("SELECT step, reward FROM evals ORDER BY step")
    words = ["train", "toy.yaml", "data.train=more.jsonl", rewards]
    for cause in ("no step left", "200 tasks from train.jsonl would be gone"):
        message = project.refusal(*words)
        assert cause in message
        _, *words = shlex.split(message.splitlines()[2])

    shown = project.run(*words)

    assert "Added 600 training tasks" in shown
    after = project.sql("SELECT step, reward FROM evals WHERE on_curve = 1 ORDER BY step")
    assert after[:2] == [(step, pytest.approx(2 * reward + 1)) for step, reward in before]
    added = project.value(
        "SELECT count(DISTINCT task_id) FROM trajectories JOIN tasks USING (task_id) "
        "WHERE added_step = 4 AND trained_step > 4"
    )
    project.run("export", "out")
    first, second = Path("out/README.md").read_text().split("Steps 5 to 8 changed these")
    assert ("py:constant" in first, "py:constant" in second) == (False, True)
    assert f"trained on {added} tasks that were added after step 4" in second
    project.run("verify")
    assert "Rescoring" not in project.run(*words)


def test_a_mistake_that_only_a_worker_can_see_is_named_and_can_be_mended(project):
    words = [LORA, "learner.max_steps=1", "data.max_eval_tasks=4"]
    for mistake, message in {
        "model.lora_target_modules=[absent]": "lora_target_modules",
        "sampler.stop_tokens=[two words]": "not one token",
    }.items():
        assert message in project.refusal("train", "toy.yaml", *words, mistake)
    assert "Finished at step 1" in project.train(*words)


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (local_workers.load_no_weights, "weight loader did nothing"),
        (local_workers.ignore_temperature, "sampling setting"),
    ],
)
def test_an_engine_that_is_silently_wrong_stops_the_run(project, monkeypatch, sabotage, cause):
    local_workers.install(monkeypatch, sabotage)
    assert cause in project.refusal("train", "toy.yaml", "sampler.temperature=0.6")
    assert project.value("SELECT max(policy_version) FROM trajectories") == 0
    [(status, reason)] = project.sql("SELECT status, reason FROM runs")
    assert (status, "disagree" in reason) == ("failed", True)


def test_a_reward_that_always_raises_stops_the_run_with_its_error(project):
    assert "the checker is broken" in project.refusal(
        "train", "toy.yaml", "rewards=mine.py:broken", "learner.max_steps=50"
    )
    assert project.value("SELECT count(reward) FROM trajectories") == 0
    assert "the checker is broken" in project.value("SELECT DISTINCT error FROM scores")


def test_data_on_which_every_group_is_flat_ends_with_a_reason(project):
    settings = ["rewards=mine.py:constant", "learner.max_steps=50", "learner.max_skipped_steps=2"]
    assert "same reward" in project.refusal("train", "toy.yaml", *settings)
    assert project.sql("SELECT step, skip_reason, loss FROM steps") == [
        (n, "nothing_to_train", None) for n in (1, 2)
    ]


def test_the_run_ends_with_its_epochs_and_an_overlong_prompt_is_skipped(project):
    project.write_tasks("few.jsonl", [{"prompt": "x" * size} for size in (1, 2, 3, 4, 5000)])
    shown = project.train(
        "data.train=few.jsonl",
        "data.epochs=2",
        "learner.max_steps=50",
        "objective.drop_zero_advantage=false",
    )
    assert "step 3 " in shown.split("Finished")[1]
    assert "1 (prompt_too_long)" in shown
    assert sorted(project.sql(TRAINED_TASKS)) == [(str(key), 2) for key in (1, 2, 3, 4)]
    assert project.sql("SELECT max(step) FROM evals") == [(3,)]
    message = project.refusal("train", "toy.yaml", "run.name=none", "sampler.max_prompt_tokens=2")
    assert "200 tasks: prompt_too_long" in message


def test_eval_and_status_describe_a_run_without_changing_it(project):
    assert "eval at step 0" in project.run("eval", "toy.yaml")
    project.train(LORA)
    [first, last] = project.sql("SELECT reward FROM evals ORDER BY step")

    project.run("eval", "toy.yaml", LORA)
    project.run("eval", "toy.yaml", "--step", "0", LORA)
    project.write_tasks("other.jsonl", [{"prompt": "Other"}])
    project.run("eval", "toy.yaml", LORA, "data.eval=other.jsonl", "sampler.eval_temperature=0")

    rewards = project.sql("SELECT reward FROM evals ORDER BY eval_id")
    assert rewards[:4] == [first, last, last, first]
    status = json.loads(project.run("status", "--json"))
    assert (status["status"], status["step"], status["evals"][-1]["tasks"]) == ("finished", 4, 1)
    assert "toy: finished (reached learner.max_steps), step 4 of 4" in project.run("status")
    assert "no weights for step 1" in project.refusal("eval", "toy.yaml", LORA, "--step", "1")


def test_a_finished_run_drops_the_weights_that_only_its_samplers_still_needed(project):
    # Step 3 is still being evaluated when the learner ends.
    project.train(LORA, "learner.eval_steps=1", "learner.save_steps=4", "learner.save_best=false")

    assert project.sql("SELECT step FROM evals ORDER BY step") == [(step,) for step in range(5)]
    assert "It has steps 0, 4." in project.refusal("eval", "toy.yaml", LORA, "--step", "3")
    assert project.value("SELECT sum(bytes) FROM kept_steps") == sum(
        file.stat().st_size for file in project.folder.glob("runs/toy/blobs/*/weights/*")
    )


def test_exports_load_with_the_stock_libraries(project, trained, tiny_model):
    import peft
    import pyarrow.parquet as pq
    import transformers

    trained(LORA)
    project.run("export", "adapter")
    project.run("export", "merged", "--merge")
    project.run("export", "rollouts.parquet")

    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained("merged").encode("hello there")])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(load("merged")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert (load(tiny_model)(ids).logits - adapted(ids).logits).abs().max() > 0.01
    card = (project.folder / "adapter" / "README.md").read_text()
    assert "4 steps, most recently with GRPO" in card
    assert f"| 4 | {project.value('SELECT reward FROM evals WHERE step = 4'):.3f} | 48 |" in card
    assert str(project.folder.parent) not in card
    rows, lines = pq.read_table("rollouts.parquet").to_pylist(), exported(project)
    assert [(row.keys(), row["rows"]) for row in rows] == [
        (line.keys(), line["rows"]) for line in lines
    ]
    assert len(rows) == project.value("SELECT count(*) FROM trajectories")
    assert "exists already" in project.refusal("export", "adapter")


def test_a_run_whose_every_step_was_skipped_is_never_a_success(project):
    for _ in range(2):
        assert "nothing to train on" in project.refusal(
            "train", "toy.yaml", "rewards=mine.py:constant"
        )


def test_raising_the_prompt_limit_brings_skipped_tasks_back(project):
    project.write_tasks("few.jsonl", [{"prompt": "x" * size} for size in (1, 50)])
    words = ["data.train=few.jsonl", "data.epochs=1", "objective.drop_zero_advantage=false"]
    project.train(*words, "sampler.max_prompt_tokens=40")
    project.train(*words)
    assert sorted(project.sql(TRAINED_TASKS)) == [("1", 1), ("2", 1)]
    assert "prompt_too_long" in project.refusal("eval", "toy.yaml", "sampler.max_prompt_tokens=2")


def test_a_run_resumes_in_another_precision_and_exports_from_any_sqlite_file(project):
    url = "sqlite:///my.db"
    words = [f"store.database_url={url}", "data.eval=null"]
    project.train(*words, "learner.max_steps=1")
    project.train(*words, "learner.max_steps=2", "model.torch_dtype=bfloat16")
    assert "model of step 2" in project.run("export", "model", "--url", url)
