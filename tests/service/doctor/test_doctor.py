import json
import socket
from dataclasses import replace

import pytest

from rollbook.doctor.run import RunStats, explain
from rollbook_storage.queries.curves import Curve, Point
from rollbook_storage.queries.reports import Progress
from tests.support.servers import on_store

RISING = [{"reward": 0.2 + step / 50} for step in range(30)]
TIMES = {"seconds/wait": [1.0], "seconds/train": [3.0], "seconds/publish": [0.1]}
HEALTHY = RunStats(
    Progress("running", None, 30, [], {"sampling": 2}),
    TIMES | {"entropy": [2.0] * 5 + [1.0] * 5, "truncated_ratio": [0.1], "reward/std": [0.5]},
    {"eval": Curve([Point(1, 0, 0.5), Point(2, 30, 0.48)], [*range(200)])},
    RISING,
    [{"split": "train", "status": "trained", "reason": None, "trajectories": 100}],
    [{"function": "judge", "error": None}] * 99 + [{"function": "judge", "error": "429"}],
    [],
    [],
    "GRPO",
)
FALLEN = {"eval": Curve([Point(1, 0, 0.5), Point(2, 30, 0.3)], [*range(200)])}
DRIFTED = {"sampler_kl": [0.2], "effective_sample_size": [0.5]}
FLAT = {"split": "train", "status": "abandoned", "reason": "zero_advantage", "trajectories": 300}


def worries(stats):
    return {
        note.topic: note.text for note in explain(stats) if note.level in ("warning", "problem")
    }


def measured(**series):
    return {"metrics": HEALTHY.metrics | series}


@pytest.mark.parametrize(
    ("change", "topic", "words"),
    [
        (
            {"trajectory_counts": [*HEALTHY.trajectory_counts, FLAT]},
            "flat groups",
            "75% of the rollouts",
        ),
        (measured(truncated_ratio=[0.0] * 20 + [0.6] * 10), "truncation", "60% of recent"),
        (measured(entropy=[2.0] * 5 + [0.1] * 5), "entropy collapse", "from 2.00 to 0.10"),
        (measured(**DRIFTED, staleness=[2.0]), "drift", "Lower sampler.max_staleness"),
        (measured(**DRIFTED, staleness=[0.0]), "drift", "the two compute differently"),
        (measured(masked_ratio=[0.6]), "masks", "drop 60% of recent tokens"),
        ({"scores": HEALTHY.scores[-4:]}, "failing reward", "judge failed on 25%"),
        ({"held_out": FALLEN}, "overfitting", "fell from 0.500 at step 0 to 0.300 at step 30"),
        ({"held_out": FALLEN, "steps": RISING[::-1]}, "regression", "did not rise"),
        ({"restarts": [{"role": "sampler", "reason": "it died"}]}, "restarts", "because it died"),
        ({"progress": Progress("interrupted", None, 3, [], {})}, "state", "same command resumes"),
    ],
)
def test_each_kind_of_trouble_is_named_and_no_other(change, topic, words):
    assert worries(HEALTHY) == {}
    found = worries(replace(HEALTHY, **change))
    assert found.keys() == {topic}
    assert words in found[topic]


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        ("GRPO", ", or raise objective.epsilon_higher or objective.kl_coef."),
        ("mine.py:loss", ", or raise objective.kl_coef."),
        ("DPO", ", or raise objective.beta."),
        ("CrossEntropy", "."),
    ],
)
def test_advice_names_only_keys_that_the_loss_takes(loss, advice):
    stats = replace(HEALTHY, loss=loss, **measured(entropy=[2.0] * 5 + [0.1] * 5))
    assert worries(stats)["entropy collapse"].endswith(f"learner.learning_rate{advice}")


@pytest.mark.parametrize(
    ("slow", "queues", "who"),
    [
        ("train", {}, "The learner"),
        ("publish", {}, "Publishing"),
        ("wait", {"sampling": 4, "scoring": 1}, "Sampling sets"),
        ("wait", {"sampling": 1, "scoring": 4}, "Scoring"),
    ],
)
def test_the_bottleneck_is_whatever_the_learner_spends_its_time_on(slow, queues, who):
    progress = replace(HEALTHY.progress, queues=queues)
    stats = replace(HEALTHY, progress=progress, **measured(**{f"seconds/{slow}": [9.0]}))
    [note] = [note for note in explain(stats) if note.topic == "bottleneck"]
    assert note.text.startswith(who)


def test_a_real_run_is_explained(project):
    project.train("rewards=[mine.py:letters, {name: mine.py:broken, weight: 0}]", "data.eval=null")
    notes = {
        n["topic"]: n["text"]
        for n in map(json.loads, project.failure("doctor", "--json").splitlines())
    }
    assert notes["state"] == "It is finished at step 4: reached learner.max_steps."
    assert "sets the pace" in notes["bottleneck"]
    assert "the checker is broken" in notes["failing reward"]
    assert "max_new_tokens" in notes["truncation"]


def test_a_sound_environment_passes_and_nothing_is_made(project, store_settings):
    shown = project.run("doctor", "toy.yaml", *on_store(store_settings))
    assert {line.split()[0] for line in shown.splitlines()} == {"ok"}
    assert "200 training and 48 held-out tasks" in shown
    assert "Call format: none. Reasoning: none in its template. Stop ids: 2 <|end|>." in shown
    assert not (project.folder / "runs").exists()


def test_one_call_finds_every_problem_and_shows_no_secret(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        shown = project.failure(
            *("doctor", "toy.yaml", "data.train=absent.jsonl", "learner.tp_size=2"),
            f"store.database_url=postgresql://me:hunter2@{nowhere}/db",
            f"store.blob_url=minio://me:hunter2@{nowhere}/bucket",
            *(
                "rewards=[llm]",
                "rewarder.judge.model=m",
                f"rewarder.judge.base_url=http://{nowhere}/v1",
            ),
        )
    problems = [line[9:].partition(":")[0] for line in shown.splitlines() if line[:7] == "problem"]
    assert problems == ["tasks, rewards and tools", "model", "database", "blobs", "judges"]
    assert "hunter2" not in shown
