"""The API and a real sampler for external agents, whose engine gives scripted replies."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pydantic import SecretStr

import rollbook
from rollbook.launch.plan import Plan
from rollbook_core.net.guard import Tokens
from rollbook_sampler.job import SamplerJob
from rollbook_storage.queues.groups import load_groups
from tests.support.episodes import Scripted
from tests.support.records import query
from tests.support.service import describe, serving

both_stores = pytest.mark.parametrize("store_settings", ["embedded", "servers"], indirect=True)


class Engine(Scripted):
    takes_patches = False

    async def close(self):
        pass


class Stage:
    """A run with one task, and so one group of two episodes."""

    def __init__(self, stack, store, model, monkeypatch, *overrides, token=None):
        self.store, self.run, self._monkeypatch = store, store.ensure_run("run"), monkeypatch
        own = ["sampler.outside_agents=true", "sampler.num_generations=2", "rewards=[environment]"]
        own += ["sampler.max_new_tokens=100", "data.system_prompt=Be brief.", f"model.name={model}"]
        config = describe(self.run, *own, *overrides)
        self._plan = Plan(config, store.run_dir, config.model)
        url = stack.enter_context(serving(store, tokens=Tokens(token and SecretStr(token))))
        self.client = stack.enter_context(rollbook.Client(url, "run", token=token))
        self.task_id = self.client.add_task("Go", columns={"level": 3}).task_id

    @contextmanager
    def sampler(self, *replies, engine_class=Engine):
        async def start_engine(*_):
            return engine

        engine, sampler = engine_class(*replies), self._plan.worker("sampler", self.run)
        self._monkeypatch.setattr(SamplerJob, "start_engine", start_engine)
        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(sampler.run)
            try:
                yield engine
            finally:
                if not working.done():
                    sampler._session.should_stop = lambda: True
                    self.client.pause(), self.client.resume()  # which wakes it
                working.result()

    def open(self):
        return self.client.open_episode(wait=30)

    def stored(self):
        """Give the second episode up if it is still on offer, and return the trajectories."""
        if other := self.client.open_episode(wait=0):
            other.fail("not played")
        until(lambda: query(self.store, "SELECT * FROM trajectories"))
        with self.run.read() as db:
            return [record.trajectory for record in load_groups(db, [1])[0].records]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def trained_ids(trajectory):
    spans = [(row, span) for row in trajectory.rows for span in row.spans if span.trained]
    return [row.tokens[span.start : span.stop].tolist() for row, span in spans]
