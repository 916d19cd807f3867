"""A sampler whose learner has stalled."""

import asyncio
import gc
from contextlib import ExitStack
from dataclasses import asdict

from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.types import Task, Trajectory
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.worker import Sampler
from rollbook_storage.queries import reports
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.vision import noise

GROUPS, SIZE, IMAGES, CACHE_BYTES = 40, 25, 30, 8192


def test_after_1000_image_rollouts_it_waits_and_holds_none_of_them(tiny_vlm, tmp_path):
    model = ModelSettings(name=str(tiny_vlm()), feature_cache_gib=CACHE_BYTES / 2**30)
    settings = SamplerSettings(engine="transformers", num_generations=SIZE, max_new_tokens=1)
    order, staleness_budget = TaskOrder(None), StalenessBudget(GROUPS // 2, 1, 1000)
    with Store(StoreSettings(), tmp_path, create=True) as store, ExitStack() as stack:
        store.backend.prepare()
        run = store.ensure_run("stalled")
        lifecycle = Lifecycle(stack.enter_context(WorkerSession(run, "driver")))
        lifecycle.become_driver()
        lifecycle.set_status("running")
        preparer = Preparer(family_of(tiny_vlm()), model, run.media.put)
        pictures = [preparer.image(noise(56, 56, n % IMAGES)) for n in range(2 * GROUPS)]
        tasks = [Task("1", "What?", None, {SHOWN: [asdict(each)]}) for each in pictures]
        add_dataset(run, "train", "noise", "digest", tasks, order)
        sampler = Sampler(run, SamplerJob(model, settings, 0, order, staleness_budget))
        before = held_trajectories()

        async def watch():
            serving = asyncio.create_task(sampler.serve())
            while not waits_after_sampling(reports.progress(run)):
                assert not serving.done(), serving.exception()
                await asyncio.sleep(0.1)
            trajectories = held_trajectories() - before
            cached = sampler._engine._policy.lm.embedder.cache.bytes
            serving.cancel()
            await asyncio.gather(serving, return_exceptions=True)
            return trajectories, cached

        trajectories, cached = asyncio.run(watch())
        assert sum(line["trajectories"] for line in reports.trajectory_counts(run)) == GROUPS * SIZE
        assert len(run.media.digests()) == IMAGES
    assert trajectories == 0
    assert 0 < cached <= CACHE_BYTES


def waits_after_sampling(progress):
    waits = "the learner" in [line["waiting_for"] for line in progress.workers]
    return waits and set(progress.queues) == {"sampled"}


def held_trajectories():
    gc.collect()
    return sum(type(each) is Trajectory for each in gc.get_objects())
