"""Workers that claim, submit, commit, die and wake up late, in any order that Hypothesis finds."""

import itertools
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rollbook_core.errors import LeaseLostError
from rollbook_storage.queries.audit import audit
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.training import StepResult
from tests.support.records import SimulatedRun

_names = itertools.count()


class Workers(RuleBasedStateMachine):
    """The model is what the workers were told: whose lease is good, and what was committed."""

    def __init__(self, store):
        super().__init__()
        self.store, self.stack = store, ExitStack()

    @initialize(staleness=st.integers(0, 2), replays=st.booleans())
    def start(self, staleness, replays):
        uses = 2 if replays and staleness > 0 else 1
        budget = StalenessBudget(2, staleness, 1000, max_trained_count=uses, max_replaced=2)
        self.played = SimulatedRun(self.stack, self.store, budget, name=f"run{next(_names)}")
        self.in_flight, self.holder, self.accepted = [], {}, set()
        self.history, self.saved, self.numbers, self.old_learners = [], 0, [0], []
        self.samplers = [self.new_sampler() for _ in range(2)]

    def new_sampler(self):
        return self.played.new_sampler(), self.played.latest

    @rule(which=st.integers(0, 1), count=st.integers(1, 3))
    def claim(self, which, count):
        queue = self.samplers[which][0]
        for work in self.played.claim(count, queue):
            assert work.lease.group_id not in self.accepted
            self.holder[work.lease.group_id] = work.lease
            self.in_flight.append((queue, work, self.played.version.number))

    @precondition(lambda self: self.in_flight)
    @rule(place=st.integers(0, 5))
    def submit(self, place):
        queue, work, version = self.in_flight.pop(place % len(self.in_flight))
        taken = self.played.submit([work], queue, version=version)
        if self.holder[work.lease.group_id] != work.lease:
            assert not taken, "a late write was accepted"
        assert not taken & self.accepted
        self.accepted |= taken

    @rule(which=st.integers(0, 1))
    def lose_a_sampler(self, which):
        """Its work stays in flight, as a frozen process's does."""
        self.played.expire(self.samplers[which][1])
        self.samplers[which] = self.new_sampler()

    @rule(flat=st.booleans(), fails=st.booleans())
    def score(self, flat, fails):
        self.played.score(lambda place: None if fails and place else 1.0)
        self.played.store_advantages("zero_advantage" if flat else None)

    @rule(checkpoint=st.booleans(), fills=st.booleans())
    def train(self, checkpoint, fills):
        if fills:
            self.claim(0, 3)
            while self.in_flight:
                self.submit(0)
            self.score(flat=False, fails=False)
        if batch := self.played.commit(checkpoint=checkpoint):
            assert self.played.version.number > self.numbers[-1], "a version was used again"
            self.numbers.append(self.played.version.number)
            self.history.append({g.id for g in batch if any(not r.left_out for r in g.records)})
            self.saved = len(self.history) if checkpoint else self.saved
        assert self.played.version.step == len(self.history)

    @rule()
    def lose_the_learner(self):
        self.old_learners.append(self.played.learner)
        self.played.restart_learner()
        del self.history[self.saved :]
        assert self.played.version.step == self.saved

    @precondition(lambda self: self.old_learners)
    @rule()
    def wake_an_old_learner(self):
        with pytest.raises(LeaseLostError):
            self.old_learners[-1].commit(StepResult([], 0.0, 0, 0, 0.0), "lora")

    def teardown(self):
        with self.stack:
            if hasattr(self, "played"):
                self.check_the_end()

    def check_the_end(self):
        for which in (0, 1):
            self.lose_a_sampler(which)
        done = len(self.history)
        for _ in range(4):
            self.train(checkpoint=False, fills=True)
        assert len(self.history) > done, "the run is stuck"
        assert [each for each in audit(self.played.run) if each.violations] == []
        stored = f"""SELECT group_id, max(trained_count), count(*) FROM trajectories
                     WHERE run = '{self.played.run.name}' GROUP BY group_id"""
        uses = {group: sum(group in batch for batch in self.history) for group in self.accepted}
        assert sorted(self.played.query(stored)) == sorted((g, n, 2) for g, n in uses.items())


def test_leases_and_commits_hold_in_any_order(store):
    # The calls never overlap, so Postgres, which is slower, only has to show that its SQL agrees.
    examples = 10 if store.database.is_embedded else 4
    quick = settings(
        max_examples=examples, stateful_step_count=25, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: Workers(store), settings=quick)
