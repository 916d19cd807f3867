"""Metrics in TensorBoard and Weights & Biases."""

import pytest

from rollbook.config import load_config
from rollbook.output.trackers import Trackers
from rollbook_storage.queries.curves import Curve, Point


def test_metrics_reach_tensorboard_and_wandb(project, monkeypatch):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(project.folder / name))
    project.train("run.report_to=[tensorboard, wandb]")

    events = EventAccumulator("runs/toy/tensorboard").Reload()
    for name in ("reward", "entropy", "grad_norm", "clip_ratio", "capped_ratio", "staleness"):
        stored = project.sql(f"SELECT value FROM metrics WHERE name = '{name}' ORDER BY step")
        logged = [float(make_ndarray(event.tensor_proto)) for event in events.Tensors(name)]
        assert logged == pytest.approx([value for (value,) in stored])
        assert len(logged) == 4
    [log] = project.folder.glob("runs/toy/wandb/offline-run-*/*.wandb")
    assert b"grad_norm" in log.read_bytes()
    assert b"eval/reward" in log.read_bytes()


def test_a_tracker_gets_the_curve_again_when_a_point_has_changed(project, monkeypatch):
    trackers, sent = Trackers(load_config("toy.yaml")), []
    monkeypatch.setattr(trackers, "log", lambda step, values: sent.append((step, *values)))
    for rewards in ([0], [0, 1], [-2, 1]):
        curve = Curve([Point(i, i, r) for i, r in enumerate(rewards)], [0])
        trackers.log_curve(curve, None, lambda _: {}, "eval")
    assert sent == [(step, name) for name in ("eval/reward", "eval/reward_2") for step in (0, 1)]
