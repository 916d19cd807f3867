"""Fitting a plan to a cluster: the engine, the shares of GPUs, and what cannot run."""

from pathlib import Path

import pytest

from rollbook.config import load_config
from rollbook.launch.hardware import fit_to_cluster, gpus_by_role
from rollbook.launch.launcher import Cluster
from rollbook.launch.plan import Plan
from rollbook_core.errors import ConfigError


def load(*overrides):
    return load_config("quickstart", overrides)


@pytest.mark.parametrize(
    ("gpus", "overrides", "engine", "sampler", "learner"),
    [
        (0, [], "transformers", 0, 0),
        (1, [], "vllm", 0.5, 0.5),
        (2, ["sampler.engine=transformers"], "transformers", 1, 1),
        (8, ["sampler.replicas=3", "sampler.inf_tp_size=2"], "vllm", 2, 1),
        (8, ["sampler.replicas=4", "learner.ranks=4"], "vllm", 1, 1),
        (4, ["sampler.replicas=8", "learner.ranks=4"], "vllm", 0.24, 0.51),
    ],
)
def test_the_engine_and_gpu_shares_follow_the_hardware(
    monkeypatch, gpus, overrides, engine, sampler, learner
):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    config = load(*overrides)
    plan = fit_to_cluster(Plan(config, Path(), config.model), Cluster(1, gpus, {}))
    assert plan.config.sampler.engine == engine
    assert gpus_by_role(config, plan.roles, gpus) == {
        "sampler": sampler,
        "learner": learner,
        "rewarder": 0,
        "teacher": 0,
    }


@pytest.mark.parametrize(
    ("gpus", "teacher", "engine", "shares"),
    [
        (0, "big", "transformers", [0, 0, 0]),
        (1, "big", "transformers", [0.49, 0.49, 0.01]),
        (2, "big", "vllm", [0.5, 0.5, 1]),
        (3, "big", "vllm", [1, 1, 1]),
        (2, "http://127.0.0.1:1/v1", "vllm", [1, 1, 0]),
    ],
)
def test_a_teacher_has_a_gpu_to_itself_unless_there_is_only_one(
    monkeypatch, gpus, teacher, engine, shares
):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    config = load("objective.loss=OPD", f"objective.teacher_model={teacher}")
    plan = fit_to_cluster(Plan(config, Path(), config.model), Cluster(1, gpus, {}))
    found = gpus_by_role(config, plan.roles, gpus)
    assert plan.config.teacher.engine == engine
    assert [found[role] for role in ("sampler", "learner", "teacher")] == pytest.approx(
        shares, abs=0.006
    )


def test_a_model_whose_pictures_vllm_cannot_be_shown_samples_with_transformers(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    for family, engine in [("MiniCPM-V 4.6", "transformers"), ("Gemma 3", "vllm")]:
        plan = fit_to_cluster(Plan(load(), Path(), load().model), Cluster(1, 1, {}), family)
        assert plan.config.sampler.engine == engine


def test_without_vllm_a_gpu_samples_with_transformers(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    plan = fit_to_cluster(Plan(load(), Path(), load().model), Cluster(1, 1, {}))
    assert plan.config.sampler.engine == "transformers"


def test_cuda_graphs_can_be_set_only_where_they_are_used(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)

    def fit(gpus, *overrides):
        config = load("sampler.cuda_graphs=false", *overrides)
        return fit_to_cluster(Plan(config, Path(), config.model), Cluster(1, gpus, {}))

    assert not fit(1, "sampler.engine=transformers").config.sampler.cuda_graphs
    for arguments in [(0,), (1,), (1, "sampler.engine=vllm")]:
        with pytest.raises(ConfigError, match="cuda_graphs"):
            fit(*arguments)


def test_what_the_cluster_cannot_run_is_refused():
    config = load("sampler.inf_tp_size=4")
    plan = Plan(config, Path(), config.model)
    with pytest.raises(ConfigError, match="cannot share an embedded store"):
        fit_to_cluster(plan, Cluster(2, 8, {}))
    with pytest.raises(ConfigError, match="no GPU here"):
        fit_to_cluster(plan, Cluster(1, 0, {}))
    with pytest.raises(ConfigError, match="needs 5 GPUs"):
        gpus_by_role(config, plan.roles, 4)
