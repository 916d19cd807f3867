"""Made-up records, and a run whose workers a test plays one call at a time."""

from dataclasses import replace

import numpy as np

from rollbook_core.teaching import TeacherScore, TokenScores
from rollbook_core.types import Probe, Row, Sampling, Score, Span, Task, Trajectory, Verdict
from rollbook_storage.db.schema import workers
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.queues.groups import Group, Record
from rollbook_storage.queues.sampling import SamplingQueue
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.queues.teaching import TeachingQueue
from rollbook_storage.queues.training import Publication, StepResult, TrainingQueue
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.weights.versions import find_version, record_gap, scratch_folder

# Text that a store must keep as it is.
AWKWARD = [
    "",
    "a\0b",
    "\ud83d",
    "'); DROP TABLE rb_runs; --",
    "%s :x ? \\",
    "🙂\u202e\r\n",
    "x" * 200_000,
]


def trajectory(prompt=(5, 6), reply=(7, 8), *, version=0, logprobs=None, **changes):
    logprobs = np.full(len(reply), -1) if logprobs is None else logprobs
    span = Span(len(prompt), version, np.array(logprobs, np.float32))
    row = Row(np.array([*prompt, *reply], np.int32), (span,))
    return replace(Trajectory((row,), "text", "stop", Sampling(256), seed=1), **changes)


def group(rewards, trajectories=None, *, number=0, epoch=0):
    """A scored group; a reward of None is one that failed."""
    pairs = zip(trajectories or [trajectory()] * len(rewards), rewards, strict=True)
    records = [
        Record(1000 * number + i, each, reward, left_out="no_score" if reward is None else None)
        for i, (each, reward) in enumerate(pairs)
    ]
    return Group(number, Task("key", "prompt"), number, epoch, 0, records)


def query(store, sql):
    with read_only_query(store.database, sql) as (_, rows):
        return [tuple(row) for row in rows]


def _with_advantage(record, left_out):
    return record if record.left_out else replace(record, advantage=1.0, left_out=left_out)


IN_ORDER = TaskOrder(None)


class SimulatedRun:
    """A running run with a sampler, a rewarder and a learner that use the store and no model."""

    GROUP_SIZE = 2
    has_teacher = False

    def __init__(self, stack, store, staleness_budget, *, tasks=50, order=IN_ORDER, name="run"):
        self._stack, self.store = stack, store
        self.staleness_budget, self.order = staleness_budget, order
        self.run = store.ensure_run(name)
        content = [Task(str(i), f"task {i}", str(i)) for i in range(tasks)]
        add_dataset(self.run, "train", "tasks.jsonl", "digest", content, order)
        self.lifecycle = Lifecycle(self.new_session("driver"))
        self.lifecycle.become_driver()
        self.lifecycle.set_status("running")
        self.sampler = self.new_sampler()
        self.rewarder = ScoringQueue(self.new_session("rewarder"))
        self.restart_learner()

    def new_session(self, role):
        self.latest = self._stack.enter_context(WorkerSession(self.run, role))
        return self.latest

    def new_sampler(self):
        return SamplingQueue(self.new_session("sampler"), self.staleness_budget, self.order)

    def restart_learner(self):
        self.learner = TrainingQueue(
            self.new_session("learner"),
            self.staleness_budget,
            self.order,
            has_teacher=self.has_teacher,
        )
        self.version = self.learner.take_over()

    def expire(self, session):
        """Make it as if the worker had been frozen for longer than its lease."""
        session._closed.set()
        session._heartbeat.join()
        with self.run.write() as db:
            db.execute(workers.update().where(workers.c.id == session.id).values(expires_at=1))

    def claim(self, groups=1000, sampler=None):
        rollouts = groups * self.GROUP_SIZE
        return (sampler or self.sampler).claim(self.version.number, rollouts, self.GROUP_SIZE)

    def submit(self, assignments, sampler=None, **changes):
        changes = {"version": self.version.number} | changes
        made = {
            a.lease: [trajectory(**{"seed": n} | changes) for n in a.slots] for a in assignments
        }
        return (sampler or self.sampler).submit(made)

    def score(self, reward=lambda place: float(place % 2)):
        def verdict(value):
            return Verdict(value, (Score("f", "1", value, "it broke" if value is None else None),))

        claimed = self.rewarder.claim(1000)
        self.rewarder.submit(
            {
                lease: {r.id: verdict(reward(i)) for i, r in enumerate(g.records) if r.awaits_score}
                for lease, g in claimed.items()
            }
        )

    def add_teacher(self):
        self.has_teacher, self.teacher = True, TeachingQueue(self.new_session("teacher"))
        self.restart_learner()

    def teach(self, claimed=None, version="1"):
        """A trajectory's nth token gets a log-prob of -n / 3, and a gap in its top 2."""

        def taught(record):
            own = -np.arange(record.trajectory.completion_tokens, dtype=np.float32) / 3
            top = np.stack([own / 2, np.full_like(own, -np.inf)], 1)
            scores = TokenScores(own, np.arange(top.size).reshape(top.shape), top)
            return replace(record, teacher=TeacherScore("big", version, scores))

        claimed = self.teacher.claim(1000) if claimed is None else claimed
        return self.teacher.submit({k: list(map(taught, g.records)) for k, g in claimed.items()})

    def store_advantages(self, left_out=None):
        groups = [
            replace(g, records=[_with_advantage(r, left_out) for r in g.records])
            for g in self.learner.scored_groups()
        ]
        if groups:
            self.learner.store_advantages(groups)

    def fill(self):
        self.submit(self.claim())
        self.score()
        self.store_advantages()

    def upload(self, content):
        with scratch_folder(self.run) as folder:
            (folder / "file").write_text(content)
            return self.run.blobs.put_folder(folder)

    def commit(self, *, checkpoint=False, checked=True, skip_reason=None, eval_dataset_id=None):
        """Train the next batch, if it is ready, and return it."""
        if batch := self.learner.next_batch():
            label = f"{self.latest.id} {self.version.number}"
            files, probe = self.upload(f"weights {label}"), Probe([1, 2], [-1.0], 0.1)
            staleness = max(self.version.step - (g.policy_step or 0) for g in batch)
            result = StepResult([g.id for g in batch], 0.5, 4, staleness, 1.0, skip_reason)
            number = self.learner.commit(result, "lora").number
            evaluated = [eval_dataset_id] if eval_dataset_id else []
            self.learner.publish(number, Publication(files, 1, probe, evaluated))
            if checkpoint:
                self.learner.add_checkpoint(number, self.upload(f"optimizer {label}"))
            with self.run.read() as db:
                self.version = find_version(db, self.run, number)
            if checked:
                record_gap(self.run, self.version.number, 1e-6)
        return batch

    def step(self, **options):
        self.fill()
        return self.commit(**options)

    def query(self, sql):
        return query(self.store, sql)
