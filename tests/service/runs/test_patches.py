"""Whole runs in bfloat16, whose versions travel as patches."""

import threading
from pathlib import Path

from safetensors.torch import load_file

from rollbook_learner.rank import Rank
from rollbook_storage.blobs import Blobs
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from rollbook_storage.weights import versions
from tests.support import local_workers, sabotage
from tests.support.weights import assert_same_bits, read_tensors

PATCHED = ("model.torch_dtype=bfloat16", "learner.learning_rate=1e-6", "data.eval=null")
SYNCHRONOUS = (*PATCHED, "sampler.max_staleness=0", "learner.save_steps=2")


def series(project, name):
    query = f"SELECT value FROM metrics WHERE name = '{name}' ORDER BY step"
    return [value for (value,) in project.sql(query)]


def refuse_patches_and_hold_up_the_first_checkpoint():
    """The checkpoint of step 2 is stored only once step 4 has been trained."""
    from rollbook_sampler.engines import UnusablePatchError
    from rollbook_sampler.engines.transformers.policy import Policy

    def refuse(_, version, weights):
        if weights.kind == "patch":
            Path(f"refused-{version}").touch()
            raise UnusablePatchError("no")

    def wait(_, key, *more):
        if threading.current_thread().name.startswith("checkpoints"):
            assert later.wait(60)

    later = threading.Event()
    sabotage.before(Policy, "load", refuse)
    sabotage.before(Blobs, "put_folder", wait)
    sabotage.before(Rank, "train_step", lambda _, batch, done, ages: done == 3 and later.set())


def test_a_run_outlives_a_corrupt_patch_and_its_samplers_get_the_learners_bits(project):
    project.train(*SYNCHRONOUS)
    whole, *patches = series(project, "published_bytes")
    assert len(patches) == 3
    assert all(0 < size < whole / 10 for size in patches)
    for name in ("seconds/commit_to_token", "seconds/sampler_pause"):
        assert len(seconds := series(project, name)) >= 2
        assert all(0 < each < 60 for each in seconds)

    with Store(StoreSettings(), project.folder / "runs" / "toy") as store:
        version = versions.stored_version(run := store.run("toy"))
        sampled = versions.fetch_weights(run, version, project.folder / "sampled").folder
    project.run("export", "model")
    masters = load_file("model/model.safetensors")
    assert_same_bits(read_tensors(sampled), {k: v.bfloat16() for k, v in masters.items()})

    # The first patch spoils the versions of both checkpoints, yet no step is lost.
    digest = version.files[min(name for name in version.files if name.startswith("patches/"))]
    [file] = project.folder.glob(f"runs/toy/blobs/*/weights/{digest}")
    file.write_bytes(file.read_bytes()[:-8] + b"bit rot!")
    assert "is corrupt" in project.train(*SYNCHRONOUS, "learner.max_steps=6")
    assert project.value("SELECT count(*) FROM policy_versions WHERE status = 'abandoned'") == 0
    assert "Every check holds" in project.run("verify")
    assert project.sql("SELECT status, step FROM runs") == [("finished", 6)]


def test_sampling_waits_for_no_checkpoint_and_an_engine_may_refuse_patches(project, monkeypatch):
    local_workers.install(monkeypatch, refuse_patches_and_hold_up_the_first_checkpoint)
    project.train(*SYNCHRONOUS, "learner.max_steps=5")
    assert [file.name for file in project.folder.glob("refused-*")] == ["refused-2"]
    assert project.value("SELECT max(policy_version) FROM trajectories") == 4
    assert "Every check holds" in project.run("verify")
    kept = "SELECT step FROM policy_versions WHERE status = 'checkpoint' ORDER BY step"
    assert project.sql(kept) == [(2,), (4,), (5,)]


def test_a_loader_that_does_nothing_stops_the_run_at_the_first_version(project, monkeypatch):
    local_workers.install(monkeypatch, local_workers.load_no_weights)
    assert "on policy version 1: the engine does not hold" in project.refusal(
        "train", "toy.yaml", *PATCHED
    )


def test_a_run_goes_on_in_float32_and_is_held_to_that_after_one_step(project):
    project.train(*SYNCHRONOUS, "learner.max_steps=1")
    project.train(*SYNCHRONOUS, "learner.max_steps=3", "model.torch_dtype=float32")
    assert series(project, "limit/max_logprob_gap") == [0.25, 0.25, 0.001]
