"""A synchronous run on one GPU: samplers and the learner take turns, whoever is lost and when.

The GPU is only counted. Each worker notes in a file when it takes memory and when it frees it.
"""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from rollbook.launch.registry import LAUNCHERS
from tests.support import local_workers
from tests.support.turns import LOG, note_memory, note_memory_and_die_holding_it

SYNCHRONOUS = ["sampler.max_staleness=0", "sampler.engine=transformers", "sampler.replicas=2"]


def on_gpus(monkeypatch, sabotage, gpus=1):
    local_workers.install(monkeypatch, sabotage)
    launcher = LAUNCHERS["sabotaging"]
    connect = launcher.connect

    @contextmanager
    def with_a_gpu():
        with connect() as cluster:
            yield replace(cluster, gpus=gpus)

    monkeypatch.setattr(launcher, "connect", with_a_gpu)


def turns_of_the_learner():
    """Check that the two roles never held memory at once, and that no engine worked without it."""
    holders, turns = {}, 0
    for line in Path(LOG).read_text().splitlines():
        pid, role, event = line.split()
        if event == "takes":
            assert set(holders.values()) <= {role}, line
            turns += role == "learner" and pid not in holders
            holders[pid] = role
        elif event == "works":
            assert pid in holders, line
        else:
            del holders[pid]
    return turns


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["learner.eval_steps=2"], id="with evaluations"),
        pytest.param(
            ["objective.loss=DPO", "data.eval=null"], id="two engines", marks=pytest.mark.cluster
        ),
        pytest.param(["learner.ranks=2", "data.eval=null"], id="ranks", marks=pytest.mark.cluster),
    ],
)
def test_samplers_sleep_while_the_learner_trains(project, monkeypatch, words):
    ranks = 2 if "learner.ranks=2" in words else 1
    on_gpus(monkeypatch, note_memory, gpus=ranks)
    project.train(*SYNCHRONOUS, "sampler.max_concurrent_rollouts=8", *words)
    assert turns_of_the_learner() == ranks * (1 + 4)  # loading, and each step
    assert project.value("SELECT count(logprob_gap) FROM steps") == 4
    evaluated = project.sql("SELECT step FROM evals WHERE reward IS NOT NULL ORDER BY step")
    assert evaluated == ([] if "data.eval=null" in words else [(0,), (2,), (4,)])


@pytest.mark.cluster
def test_a_worker_that_dies_in_its_turn_holds_nobody_up(project, monkeypatch):
    on_gpus(monkeypatch, note_memory_and_die_holding_it)
    shown = project.train(*SYNCHRONOUS, "data.eval=null", "learner.save_steps=1")
    assert "Replacing the learner" in shown
    assert "Replacing the sampler" in shown
    assert turns_of_the_learner() >= 2 + 4
    assert project.value("SELECT max(step) FROM steps") == 4
