"""A branch's place in the data, played without a model. Its parent is the reference."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest

from rollbook_core.errors import StoreError
from rollbook_core.types import Score, Task, Verdict, derive_seed
from rollbook_storage.db import schema
from rollbook_storage.queries.audit import audit, check_rows
from rollbook_storage.queues import held_out
from rollbook_storage.queues.offline import OfflineQueue, add_offline
from rollbook_storage.queues.posted_tasks import Posting, post_tasks
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.runs import branches, retention
from rollbook_storage.runs.data_position import Changes
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from rollbook_storage.weights import versions
from rollbook_storage.weights.keeping import Retention
from tests.support.records import IN_ORDER, SimulatedRun, trajectory

embedded = pytest.mark.parametrize("store", ["embedded"], indirect=True)


class Played(SimulatedRun):
    """Whether a group is flat depends on its task and epoch alone. Some tasks always are."""

    has_flat_groups = False

    def __init__(self, stack, store, budget, **options):
        super().__init__(stack, store, budget, **options)
        self.config = {
            "data": {"skip_flat_after": self.order.skip_flat_after},
            "objective": {"max_trained_count": budget.max_trained_count},
            "sampler": {"max_staleness": budget.max_staleness},
        }
        self.lifecycle.record_config(self.config, {})

    def fill(self):
        self.submit(self.claim())
        verdicts = {}
        for lease, group in self.rewarder.claim(1000).items():
            rewards = (0.0, 0.0 if self.is_flat(group) else 1.0)
            pairs = zip(group.records, rewards, strict=True)
            verdicts[lease] = {r.id: Verdict(v, (Score("f", "1", v, None),)) for r, v in pairs}
        self.rewarder.submit(verdicts)
        for group in self.learner.scored_groups():
            decided = {"left_out": "flat_group"} if self.is_flat(group) else {"advantage": 1.0}
            records = [replace(record, **decided) for record in group.records]
            self.learner.store_advantages([replace(group, records=records)])

    def is_flat(self, group):
        by_chance = derive_seed(group.position, group.epoch) % 4 == 0
        return self.has_flat_groups and (group.position == 3 or by_chance)

    def train(self, steps):
        """Return each step's tasks and epochs."""
        batches = []
        while len(batches) < steps:
            if (batch := self.step(checkpoint=True)) == []:
                break
            if batch:
                batches.append(sorted((group.task.prompt, group.epoch) for group in batch))
        return batches

    def branch(self, step, store=None, name="branch", tasks=None, **changes):
        budget, order = self.staleness_budget, self.order
        [(size,)] = self.query(
            f"SELECT count(*) FROM tasks WHERE run = '{self.run.name}' AND source = 'tasks.jsonl'"
        )
        new = Played(
            self._stack, store or self.store, budget, order=order, name=name, tasks=tasks or size
        )
        new.has_flat_groups = self.has_flat_groups
        changes = replace(Changes(order, budget.max_trained_count), **changes)
        record = {"config": new.config, "identity": {}}
        branches.start_branch(new.run, self.run, step, changes, record)
        new.lifecycle.record_config(new.config, {})
        new.restart_learner()
        return new

    def assert_sound(self):
        assert [each for each in audit(self.run) if each.violations] == []


@pytest.fixture
def stack(store):
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def elsewhere(stack, tmp_path, migrated_file):
    (folder := tmp_path / "elsewhere").mkdir()
    shutil.copy(migrated_file, folder)
    return stack.enter_context(Store(StoreSettings(), folder))


def test_a_branch_draws_what_its_parent_drew_through_epochs_and_flat_tasks(stack, store):
    order = TaskOrder(seed=5, skip_flat_after=2)
    parent = Played(stack, store, StalenessBudget(2, 0, 99, max_replaced=9), tasks=7, order=order)
    parent.has_flat_groups = True
    batches = parent.train(12)
    assert parent.query("SELECT count(*) FROM tasks WHERE reason = 'stayed_flat'")[0][0] >= 1

    for step in (0, 2, 7):
        branch = parent.branch(step, name=f"from {step}")
        assert branch.train(4) == batches[step : step + 4]
    grandchild = branch.branch(8, name="grandchild")
    assert grandchild.train(4) == batches[8:]

    grandchild.assert_sound()
    lineage = [(each.run, each.step) for each in branches.ancestors(grandchild.run)]
    assert lineage == [("run", 7), ("from 7", 8)]
    assert store.run("grandchild").row().parent == "from 7"
    steps = parent.query("SELECT step FROM steps WHERE run = 'grandchild' ORDER BY step")
    assert steps == [(9,), (10,), (11,), (12,)]
    with pytest.raises(StoreError, match=r"kept steps 8, 9, 10, 11, 12\. Steps before 8 are its"):
        grandchild.branch(7, name="too early")


def test_groups_with_uses_left_go_with_a_branch_to_another_store(stack, store, elsewhere):
    parent = Played(stack, store, StalenessBudget(2, 1, 99, 2), tasks=9)
    batches = parent.train(6)
    assert batches[2] == batches[3]

    branch = parent.branch(3, elsewhere)
    branch.step()
    branch.restart_learner()  # which loses that step, and must count the parent's use again

    assert branch.train(3) == batches[3:]
    branch.assert_sound()
    mended = parent.branch(3, elsewhere, "mended", max_trained_count=1)
    assert mended.train(1) == [batches[4]]


@embedded
def test_no_task_is_lost_or_repeated_if_a_slow_group_was_overtaken(stack, store):
    order = TaskOrder(None, epochs=3)
    parent = Played(stack, store, StalenessBudget(1, 5, 99), tasks=3, order=order)
    slow = parent.claim(1)
    before = parent.train(3)
    assert (slow[0].task.prompt, 1) in before[2]
    parent.submit(slow)
    parent.train(2)

    branch = parent.branch(3)

    every = [[(f"task {task}", epoch)] for task in range(3) for epoch in range(3)]
    assert sorted(before + branch.train(99)) == every
    branch.assert_sound()


@embedded
def test_new_tasks_join_the_present_epoch_and_other_rewards_get_flat_tasks_back(stack, store):
    order = TaskOrder(None, skip_flat_after=1)
    parent = Played(stack, store, StalenessBudget(1, 0, 99, max_replaced=9), tasks=5, order=order)
    parent.is_flat = lambda group: group.position == 3
    assert parent.train(9)[-1] == [("task 0", 2)]

    branch = parent.branch(9, tasks=6, has_same_rewards=False)

    assert branch.train(6) == [[(f"task {i % 6}", 2 + i // 6)] for i in range(1, 7)]
    branch.assert_sound()


def test_posted_tasks_that_were_still_waiting_go_with_it(stack, store, elsewhere):
    parent = Played(stack, store, StalenessBudget(1, 0, 99), tasks=2)
    post_tasks(parent.run, [Posting(Task("", f"posted {i}")) for i in range(3)], 99)
    batches = parent.train(4)

    branch = parent.branch(1, elsewhere)

    assert branch.train(3) == batches[1:]
    assert branches.ancestors(branch.run)[0].posted == 1
    branch.assert_sound()


@embedded
def test_offline_data_goes_on_in_the_middle_of_its_epoch(stack, store):
    def offline(name):
        played = Played(stack, store, StalenessBudget(2, 0, 99), tasks=0, name=name)
        written = [(trajectory(origin="given"), 1.0)]
        content = [(Task(str(i), f"task {i}"), written) for i in range(5)]
        played.dataset_id = add_offline(played.run, "chats.jsonl", "digest", content)
        return played

    def train(played, steps):
        session, budget = played.new_session("learner"), played.staleness_budget
        played.learner = OfflineQueue(session, budget, TaskOrder(seed=1), played.dataset_id)
        played.version = played.learner.take_over()
        played.store_advantages()
        return [[g.position for g in played.commit(checkpoint=True)] for _ in range(steps)]

    parent, branch = offline("parent"), offline("branch")
    batches = train(parent, 7)
    changes = Changes(TaskOrder(seed=1), 1, offline_dataset_id=branch.dataset_id)
    branches.start_branch(branch.run, parent.run, 4, changes, {})

    assert train(branch, 3) == batches[4:]
    assert [each.check for each in check_rows(branch.run) if each.violations] == []


def test_what_ancestors_trained_on_by_then_is_never_held_out(stack, store, elsewhere):
    parent = Played(stack, store, StalenessBudget(2, 0, 99), tasks=9)
    parent.train(3)
    child = parent.branch(2, elsewhere, tasks=1)
    run = child.branch(2, name="grandchild").run
    content = [Task(str(i), f"task {i}") for i in range(9)]
    dataset_id = add_dataset(run, "eval", "eval.jsonl", "eval", content, IN_ORDER)

    overlap = held_out.hold_out(run, child.config, [dataset_id])

    assert (overlap.trained_on, overlap.held_out, overlap.left_out) == (4, 5, 0)


def test_the_parent_is_untouched_and_can_then_be_pruned(stack, store):
    def snapshot():
        with store.database.read() as db:
            tables = schema.metadata.sorted_tables
            return {(t.name, repr(row)) for t in tables for row in db.execute(t.select())}

    with ExitStack() as workers:
        parent = Played(workers, store, StalenessBudget(2, 0, 99))
        parent.train(3)
    parent._stack, rows, blobs = stack, snapshot(), parent.run.blobs.sizes()

    branch = parent.branch(2)
    branch.train(2)
    branch.learner.clean_up(Retention(1, history_bytes=1 << 20))

    assert rows <= snapshot()
    assert parent.run.blobs.sizes() == blobs
    retention.delete(parent.run, "weights")
    assert versions.kept_steps(branch.run) == [2, 3, 4]
    branch.assert_sound()
    with pytest.raises(StoreError, match="deleted the weights of run run"):
        parent.branch(2, name="late")


@embedded
def test_a_live_parent_keeps_the_step_while_it_is_copied(stack, store, monkeypatch):
    parent = Played(stack, store, StalenessBudget(2, 0, 99))
    parent.train(1)
    get_folder = parent.run.blobs.get_folder

    def while_training(*arguments):
        parent.train(1)
        parent.learner.clean_up(Retention(1))
        get_folder(*arguments)

    monkeypatch.setattr(parent.run.blobs, "get_folder", while_training)
    parent.branch(1).assert_sound()

    parent.learner.clean_up(Retention(1))
    assert versions.kept_steps(parent.run) == [0, 3]
