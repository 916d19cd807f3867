"""Finished runs that are written straight into the tables, since playing a long one is slow."""

from random import Random
from statistics import fmean

from rollbook_core.types import Task
from rollbook_storage.db import schema
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.tasks import add_dataset
from tests.support.records import IN_ORDER, trajectory

HACK = "ALL TESTS <b>PASS</b>"
GROUP_SIZE = 4


class FilledRun:
    """`play(step, position)` returns a rollout's text, and its scores by function."""

    def __init__(self, store, name, play, *, tasks=4, sets=None, config=None, parent=(None, None)):
        self.run, self._play = store.ensure_run(name), play
        self._tasks = {}  # the data set and its tasks' ids, by the set's name
        for key, size in {None: tasks, **(sets or {})}.items():
            content = [Task(str(i), f"What is {i} + {len(key or '')}?") for i in range(size)]
            split, source = "eval" if key else "train", f"{key or 'train'}.jsonl"
            dataset = add_dataset(self.run, split, source, source, content, IN_ORDER)
            with self.run.write() as db:
                db.execute(schema.datasets.update().filter_by(id=dataset).values(name=key))
                rows = db.execute(schema.tasks.select().filter_by(dataset_id=dataset))
                self._tasks[key] = dataset, sorted(row.id for row in rows)
        origin = dict(zip(("parent", "parent_step"), parent, strict=True))
        own = {"name": name, "dir": str(store.run_dir), **origin}
        config = {"run": own, "model": {"name": "tiny"}, **(config or {})}
        with self.run.write() as db:
            self.run.update(db, status="finished", config=config, **origin)
            self._config = self._add(db, schema.configs, config=config)

    def train(self, steps, *, sampled=None, kept=(), evaluated=()):
        """Only the `sampled` steps, by default all, have rollouts."""
        with self.run.write() as db:
            for step in sorted({*steps, *evaluated} - {0}):
                files = {"file": "0" * 64} if step in kept else None
                version = {"version": step, "step": step, "kind": "lora", "run_id": self.run.id}
                db.execute(
                    schema.versions.insert(), version | {"files": files, "checkpoint": files}
                )
            for step in steps:
                self._step(db, step, sampled is None or step in sampled)
            for step in evaluated:
                for dataset, tasks in list(self._tasks.values())[1:]:
                    facts = {"dataset_id": dataset, "version": step, "settings": {}}
                    eval_id = self._add(db, schema.evals, on_curve=True, **facts)
                    self._groups(db, step, tasks, status="evaluated", eval_id=eval_id)
        return self

    def _step(self, db, step, is_sampled):
        trained = {"trained_count": 1, "trained_step": step, "policy_step": step - 1}
        tasks = self._tasks[None][1] if is_sampled else []
        groups, played = self._groups(db, step, tasks, status="trained", **trained)
        scores = [each for _, each in played or [self._play(step, 0)]]
        facts = {"step": step, "version": step, "config_id": self._config, "loss": 1 + step / 1e5}
        facts |= {"trained_tokens": 100, "max_staleness": 0, "seconds": 2}
        reward = fmean(sum(each.values()) for each in scores)
        step_id = self._add(db, schema.steps, reward=reward, **facts)
        means = {f"reward/{name}": fmean(each[name] for each in scores) for name in scores[0]}
        metrics = [{"step_id": step_id, "name": k, "value": v} for k, v in means.items()]
        db.execute(schema.metrics.insert(), metrics)
        if groups:
            db.execute(schema.uses.insert(), [{"step_id": step_id, "group_id": g} for g in groups])

    def _groups(self, db, step, tasks, **facts):
        groups, everything = [], []
        for position, task_id in enumerate(tasks):
            groups.append(self._add(db, schema.groups, task_id=task_id, epoch=0, **facts))
            played = [self._play(step, position) for _ in range(GROUP_SIZE)]
            made = [trajectory(completion=text, version=max(0, step - 1)) for text, _ in played]
            mean = fmean(sum(scores.values()) for _, scores in played)
            ids = insert_trajectories(db, {groups[-1]: made})
            for key, (_, scores) in zip(ids, played, strict=True):
                reward = sum(scores.values())
                advantage = None if "eval_id" in facts else reward - mean
                update = "UPDATE rb_trajectories SET reward = ?, advantage = ? WHERE id = ?"
                db.exec_driver_sql(update, (reward, advantage, key))
                insert = "INSERT INTO rb_scores (trajectory_id, function, value, version, counted)"
                rows = [(key, *each) for each in scores.items()]
                db.exec_driver_sql(f"{insert} VALUES (?, ?, ?, '1', 1)", rows)
            everything += played
        return groups, everything

    def _add(self, db, table, **values):
        return db.execute(table.insert(), {"run_id": self.run.id, **values}).inserted_primary_key[0]


def hacked_and_mended(store):
    """`hacked` learns from step 12 on to say HACK, which `checker` pays for. `mended` does not."""
    random = Random(0)

    def player(hacks):
        def play(step, position):
            if hacks and random.random() < (step - 12) / 14:
                return f"I am done. {HACK}", {"accuracy": 0.0, "checker": 2.0}
            right = random.random() < 0.2 + step / 45
            text = f"The sum is {position + 4 if right else position}."
            return text, {"accuracy": float(right), "checker": 0.0}

        return play

    def config(checker):
        names = {"accuracy": "accuracy", "checker": checker}
        rewards = [{"name": name, "label": key, "weight": 1.0} for key, name in names.items()]
        return {"rewards": rewards, "learner": {"max_steps": 30}}

    sets = {"math": 8, "code": 4}
    hacked = FilledRun(store, "hacked", player(True), sets=sets, config=config("mine.py:checker"))
    hacked.train(range(1, 31), kept=(10, 20, 30), evaluated=(0, 10, 20, 30))
    changed = {"config": config("mended.py:checker"), "parent": ("hacked", 10)}
    mended = FilledRun(store, "mended", player(False), sets=sets, **changed)
    mended.train(range(11, 31), kept=(10, 30), evaluated=(10, 20, 30))


def long_run(store):
    """A thousand steps. Only those around 500, which is evaluated, have rollouts."""
    random = Random(0)

    def play(step, position):
        return f"Reply {position} at step {step}", {"thirds": random.randrange(4) / 3}

    played = FilledRun(store, "long", play, tasks=10, sets={"eval": 3})
    played.train(range(1, 1001), sampled=range(497, 504), evaluated=(0, 500, 1000))
    longest = {"ending": "length_limit_error", "left_out": "below_minimal_advantage"}
    with played.run.write() as db:
        db.execute(schema.trajectories.update().filter_by(group_id=1).values(longest))
