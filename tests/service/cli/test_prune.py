import argparse
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from rollbook.api.app import create_app
from rollbook.cli.commands import prune
from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.db import schema
from rollbook_storage.queues.staleness import StalenessBudget
from tests.support.records import SimulatedRun, query
from tests.support.showcase import NAME, Showcase

ALL = ["--weights", "--pictures", "--tokens"]


def run_prune(capsys, *words):
    parser = argparse.ArgumentParser()
    prune.add_arguments(parser)
    capsys.readouterr()
    assert prune.run(parser.parse_args(map(str, words))) == 0
    return capsys.readouterr().out


@pytest.fixture
def pruned(store, capsys):
    url, blobs = store.settings.database_url, store.settings.blob_url
    where = ["--url", url, "--blob-url", blobs] if url else ["--dir", store.run_dir]
    return lambda *words: run_prune(capsys, *where, *words)


def bulk(run):
    [(payloads,)] = query(run.store, "SELECT count(*) FROM rb_payloads")
    return len(run.blobs.digests()), len(run.media.digests()), payloads


def test_only_what_was_asked_for_is_deleted_and_readers_are_told(store, tiny_model, pruned):
    with ExitStack() as stack:
        shown = Showcase(stack, store, tiny_model)
        run, before = shown.run, bulk(shown.run)
        assert "in use" in pruned(*ALL, "--unfinished")
        shown.lifecycle.set_status("stopped")
    assert "can be resumed" in pruned(*ALL)
    with run.write() as db:
        run.update(db, status="finished")
    assert "0.0 days old" in pruned(*ALL, "--older-than", 1)
    counts = "{} files of weights, {} pictures, {} trajectories' tokens".format(*before)
    assert pruned(*ALL, "--dry-run") == f"{NAME}: would delete {counts}\n"
    assert bulk(run) == before
    assert query(store, "SELECT * FROM prunings") == []

    with run.write() as db:
        db.execute(schema.versions.update().values(created_at=1))
    text = query(store, "SELECT * FROM trajectories ORDER BY trajectory_id")
    pruned("--weights", "--older-than", 1)
    assert bulk(run) == (0, *before[1:])
    pruned(*ALL)
    assert bulk(run) == (0, 0, 0)
    assert query(store, "SELECT * FROM trajectories ORDER BY trajectory_id") == text
    assert query(store, "SELECT DISTINCT status FROM policy_versions WHERE step > 0") == [
        ("cleaned_up",)
    ]

    client, path = TestClient(create_app(store), base_url="http://127.0.0.1"), f"/v1/runs/{NAME}"
    assert client.get(path).json()["pruned"] == ["weights", "pictures", "tokens"]
    [(episode,)] = query(store, "SELECT trajectory_id FROM trajectories WHERE turns = 2")
    full = client.get(f"{path}/trajectories/{episode}").json()
    assert ("rollbook prune" in full["note"], full["rows"], len(full["episode"])) == (True, [], 2)
    assert client.get(f"{path}/pictures/{shown.picture.digest}").status_code == 410


def test_a_stopped_run_keeps_the_tokens_that_its_resume_trains_on(store, pruned):
    with ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(2, 1, 100))
        played.step(checkpoint=True)
        undone = played.step()
    assert "deleted 4 trajectories' tokens" in pruned("--tokens", "--unfinished")
    with ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(2, 1, 100))
        again = played.step()
    assert [(g.id, len(g.records)) for g in again] == [(g.id, 2) for g in undone]


def test_a_vague_request_or_the_wrong_blob_store_deletes_nothing(store, pruned, tmp_path):
    with ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(2, 1, 100), name="a-warm-start")
        played.step(checkpoint=True)
        played.lifecycle.set_status("finished")
    assert "a starts from it" in pruned(*ALL)
    store.ensure_run("b")
    for words in ([], ALL, [*ALL, "--older-than", "nan"]):
        with pytest.raises(ConfigError):
            pruned(*words)
    with pytest.raises(StoreError, match="is missing"):
        pruned(*ALL, "--run", "a-warm-start", "--unfinished", "--blob-url", tmp_path / "elsewhere")
    assert query(store, "SELECT * FROM prunings") == []


def test_commands_say_that_a_run_was_pruned(project, trained, capsys):
    trained()
    run_prune(capsys, *ALL)
    for words in (["export", "model"], ["export", "rollouts.jsonl"], ["rescore", "toy.yaml"]):
        assert "`rollbook prune` deleted" in project.refusal(*words)
    project.refusal("train", "toy.yaml", "learner.max_steps=5")
    assert project.sql("SELECT status, step FROM runs") == [("finished", 4)]
