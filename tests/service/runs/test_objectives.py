"""Whole runs of the objectives and data sources other than plain GRPO."""

from functools import partial
from pathlib import Path

import pytest

from tests.support import local_workers
from tests.support.models import make_model

GAIN = "SELECT sum(CASE WHEN step > 0 THEN reward ELSE -reward END) FROM evals"
LORA = "model.use_peft=true learner.learning_rate=2e-2"
OFF = "sampler.enable_sampling=false"
REPLAY = ["objective.max_trained_count=2", "objective.drop_zero_advantage=false", "data.eval=null"]
SFT = [OFF, "objective.loss=CrossEntropy"]


@pytest.mark.parametrize(
    "settings",
    [
        f"objective.loss=ce-grpo objective.kl_coef=0.01 learner.groups_per_step=8 {LORA}",
        "objective.loss=GSPO objective.token_level_loss=false learner.mini_batches=3",
        "objective.loss=MINIRL objective.proximal=recompute objective.advantage_estimator=loo",
        "objective.loss=CISPO objective.kl_coef.schedule=cosine "
        "objective.kl_coef.max=0.01 objective.kl_coef.min=0",
        "objective.loss=CrossEntropy objective.skip_non_positive_advantage=true",
        "objective.loss=DPO learner.groups_per_step=32",
    ],
)
def test_each_objective_raises_the_held_out_reward(project, settings):
    # Synchronous, so that the result follows from the seed and not from timing.
    project.train("learner.max_steps=12", "sampler.max_staleness=0", *settings.split())
    assert project.value(GAIN) > 0.08
    assert project.sql("SELECT DISTINCT max_staleness FROM steps") == [(0,)]


def test_xpo_learns_from_one_completion_of_the_policy_and_one_of_the_starting_model(project):
    pairs = ["objective.loss=XPO", "learner.groups_per_step=32"]
    project.train(*pairs, "learner.max_steps=12", "sampler.max_staleness=0")
    assert project.value(GAIN) > 0.08
    training = "FROM trajectories WHERE split = 'train'"
    assert project.sql(
        f"SELECT DISTINCT count(*), count(policy_version), sum(advantage) {training} "
        f"GROUP BY group_id"
    ) == [(2, 1, 0)]
    late = dict(
        project.sql(f"SELECT origin, avg(reward) {training} AND trained_step > 7 GROUP BY origin")
    )
    assert late["policy"] > late["reference"] + 0.1
    assert project.value(
        "SELECT value FROM metrics WHERE name = 'loss/dpo' AND step = 1"
    ) == pytest.approx(0.6931, abs=1e-3)


def test_a_noisy_sampler_is_measured_masked_and_named_by_the_doctor(project, monkeypatch):
    local_workers.install(monkeypatch, partial(local_workers.add_noise_to_logits, 0.8))
    words = ["sampler.max_staleness=0", "learner.max_logprob_gap=9", "data.eval=null"]
    project.train(*words, "objective.token_mask=[0.5, 2]")

    means = dict(project.sql("SELECT name, avg(value) FROM metrics GROUP BY name"))
    # Under the sampler, log w is then normal with a deviation of 0.8 and a mean of -0.32.
    assert means["sampler_kl"] == pytest.approx(0.32, abs=0.08)
    assert means["effective_sample_size"] == pytest.approx(0.53, abs=0.1)
    assert means["masked_ratio"] == pytest.approx(0.42, abs=0.06)
    assert "The learner has drifted from the sampler" in project.run("doctor")


def test_replay_trains_groups_again_within_the_staleness_bound(project):
    project.train(*REPLAY)
    assert project.sql(
        "SELECT DISTINCT trained_count, trained_step FROM trajectories "
        "WHERE split = 'train' ORDER BY 2"
    ) == [(2, 2), (2, 4)]
    assert project.value("SELECT max(max_staleness) FROM steps") <= 2


def test_every_record_left_out_shows_its_reason(project):
    project.train(
        "rewards=mine.py:flaky",
        "rewarder.max_failure_rate=1",
        "objective.resample_error_records=true",
        "objective.reserve_context_error_count=5",
        "objective.minimal_advantage=-0.5",
    )
    left_out = "FROM trajectories WHERE split = 'train' AND trained_count = 0"
    assert {"no_score", "limit_reached", "below_minimal_advantage"} <= {
        r for (r,) in project.sql(f"SELECT reason {left_out}")
    }
    assert project.value(f"SELECT count(*) {left_out} AND reason IS NULL") == 0
    sizes = project.sql(
        "SELECT count(*), count(reward) FROM trajectories WHERE split = 'train' GROUP BY group_id"
    )
    assert all(scored == 8 or total == 24 for total, scored in sizes)
    assert max(total for total, _ in sizes) > 8


def test_a_loss_that_stays_non_finite_is_counted_and_stops_the_run(project):
    (project.folder / "loss.py").write_text("def nan(logprobs): return logprobs.sqrt()\n")
    message = project.refusal(
        "train", "toy.yaml", "objective.loss=loss.py:nan", "learner.max_skipped_steps=3"
    )
    assert "not finite, and 3 steps in a row" in message
    assert project.sql("SELECT skip_reason FROM steps") == [("non_finite_gradient",)] * 3
    assert project.value("SELECT max(trained_count) FROM trajectories") == 0


def test_supervised_training_from_a_chat_file_and_then_rl_from_its_result(project):
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"Q{50 + i}"},
                {"role": "assistant", "content": "abc"},
            ]
        }
        for i in range(10)
    ]
    project.write_tasks("chat.jsonl", chats)
    settings = [
        *SFT,
        "data.train=chat.jsonl",
        "data.epochs=8",
        "learner.learning_rate=1e-2",
        "rewards=exact_match",
        "learner.groups_per_step=4",
    ]
    project.train(*settings, "learner.max_steps=2")
    assert "the tasks are used up" in project.train(*settings, "learner.max_steps=99")

    assert project.sql(
        "SELECT DISTINCT status, trained_count, completion_tokens FROM trajectories "
        "WHERE split = 'train'"
    ) == [("trained", 8, 4)]
    assert project.sql("SELECT count(*), sum(trained_tokens) FROM steps") == [(24, 320)]
    learnt = project.value("SELECT reward FROM evals WHERE step = 24")
    assert learnt > 0.5

    project.train(
        "run.name=next",
        "model.name=run:toy",
        "rewards=exact_match",
        "learner.max_steps=1",
        "model.use_peft=true",
        "objective.drop_zero_advantage=false",  # it may be right every time already
    )
    assert project.value("SELECT reward FROM evals WHERE step = 0", run="next") == learnt
    project.run("export", "--run", "next", "--merge", "final")


def test_supervised_training_needs_no_rewards_and_no_sampler(project):
    shown = project.train(*SFT, "rewards=[]", "data.eval=null", "sampler.max_new_tokens=256")
    assert "sampler" not in shown
    first, *_, last = project.sql("SELECT loss FROM steps ORDER BY step")
    assert last < first


def test_a_run_learns_offline_from_the_rollouts_of_another(project):
    project.train("learner.max_steps=10", "data.eval=null")
    stored = ["data.train=run:toy", "data.epochs=1", "learner.max_steps=99"]
    project.train(*stored, "run.name=offline", OFF, "objective.proximal=recompute")
    assert project.value(GAIN, run="offline") > 0.08


def test_a_condition_chooses_stored_rollouts_of_this_run_or_another(project, store_settings):
    url = store_settings.database_url
    store = [f"store.database_url={url}"] if url else []
    project.train(*store, "learner.max_steps=2", "data.max_eval_tasks=4")

    def rollouts(run, condition):
        query = f"SELECT completion, reward FROM trajectories WHERE run = '{run}' AND {condition}"
        return project.sql(f"{query} ORDER BY trajectory_id", run=run, url=url)

    chosen = rollouts("toy", "split = 'train' AND reward > 0.2")
    assert chosen
    stored = [*store, *SFT, "data.train=run:toy", "data.epochs=1", "learner.max_steps=99"]
    stored += ["data.max_eval_tasks=4"]
    project.train(*stored, "run.name=student", "data.where=reward > 0.2")
    project.train(*stored, "data.where=reward > 0.2 OR split = 'eval'")

    copied = "origin = 'given' AND trained_count = 1"
    assert rollouts("student", copied) == rollouts("toy", copied) == chosen
    for change, message in {
        "data.where=rewad > 1": "data.where: The query failed",
        "data.where=reward > 99": "no scored training rollouts",
        "data.train=run:absent": "neither a run",
    }.items():
        assert message in project.refusal("train", "toy.yaml", *stored, "run.name=bad", change)


def test_ids_from_another_tokenizer_are_refused(project, trained):
    trained()
    other = make_model(project.folder / "other")
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace('"<300>"', '"<other>"'))
    message = project.refusal(
        "train", "toy.yaml", "run.name=b", f"model.name={other}", "data.train=run:toy", *SFT
    )
    assert "another tokenizer" in message
    message = project.refusal(
        "train",
        "toy.yaml",
        "run.name=c",
        "objective.loss=DPO",
        f"objective.reference_model={other}",
    )
    assert "another tokenizer" in message


def test_the_example_loss_and_advantage_train(project):
    example = Path(__file__).parents[3] / "examples" / "objectives.py"
    project.train(
        f"objective.loss={example}:truncated_reinforce",
        f"objective.advantage_estimator={example}:above_median",
        "learner.max_steps=12",
    )
    assert project.value(GAIN) > 0.08


def test_records_left_out_are_judged_again_when_the_setting_is_mended(project):
    rows = [{"prompt": "x" * size, "answer": "abc"} for size in (1, 2, 5000)]
    project.write_tasks("chat.jsonl", rows)
    words = [*SFT, "data.train=chat.jsonl", "data.epochs=1"]
    assert "3 trajectories: too_long" in project.refusal(
        "train", "toy.yaml", *words, "learner.max_tokens=8"
    )
    project.train(*words)
    training = "SELECT status, reason FROM trajectories WHERE split = 'train' ORDER BY task_id"
    assert project.sql(training) == [("trained", None)] * 2 + [("abandoned", "too_long")]
    project.write_tasks("chat.jsonl", rows[:1])
    assert "data.train has other tasks" in project.refusal("train", "toy.yaml", *words)


def test_runs_that_share_a_folder_each_start_from_the_run_they_name(project):
    for name, start in (("toy", []), ("b", ["model.name=run:toy"]), ("c", ["model.name=run:b"])):
        project.train(f"run.name={name}", "run.dir=runs/toy", "learner.max_steps=2", *start)
    rewards = [reward for (reward,) in project.sql("SELECT reward FROM evals ORDER BY eval_id")]
    assert rewards[1:-1:2] == rewards[2::2]
    assert len(set(rewards)) == 4


def test_extending_a_run_resumes_its_replays(project):
    for steps in (1, 2):
        project.train(*REPLAY, f"learner.max_steps={steps}")
    counts = "SELECT DISTINCT trained_count FROM trajectories WHERE split = 'train'"
    assert project.sql(counts) == [(2,)]
