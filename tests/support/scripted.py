"""A run whose rollouts and scores a test dictates, written in bulk rather than played."""

from collections import defaultdict
from statistics import fmean

import sqlalchemy as sa

from rollbook_core.types import Task
from rollbook_storage.db import schema
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.runs.configs import add_config


class ScriptedRun:
    """A group is a list of rollouts, and a rollout its completion and its scores by function."""

    def __init__(self, store, name, rewards, **sections):
        self.run, self.steps, self._rows = store.ensure_run(name), 0, defaultdict(list)
        self._next_id = self.run.id << 32
        self._task_id = self._add_tasks("train", ["task"])[1]["task"]
        self.configure(rewards, **sections)

    def configure(self, rewards, **sections):
        """`rewards` gives each function's version and weight, for the steps to come."""
        self._versions = {name: version for name, (version, _) in rewards.items()}
        self._weights = {name: weight for name, (_, weight) in rewards.items()}
        listed = [{"name": name, "weight": weight} for name, weight in self._weights.items()]
        own = {"name": self.run.name, "dir": str(self.run.store.run_dir)}
        config = {"run": own, "rewards": listed, **sections}
        identity = {"rewards": list(self._weights.items()), "reward_versions": self._versions}
        with self.run.write() as db:
            self.run.update(db, config=config, identity=identity, status="finished")
            add_config(db, self.run, config, self._versions)
            self._config_id = db.scalar(sa.select(sa.func.max(schema.configs.c.id)))

    def step(self, groups, *, kept=False, lag=0):
        """Flat groups are replaced, as in a real run. `lag` is the rollouts' staleness."""
        step = self.steps = self.steps + 1
        place = {"run_id": self.run.id, "version": step, "step": step}
        self._add(schema.versions, **place, kind="lora", checkpoint={"a": "b"} if kept else None)
        rollouts = [scores for group in groups for _, scores in group]
        totals = {"trained_tokens": 1, "max_staleness": lag, "seconds": 1}
        step_id = self._add(schema.steps, **place, **totals, config_id=self._config_id)
        means = {f"reward/{f}": fmean(each[f] for each in rollouts) for f in self._weights}
        for name, value in (means | {"reward": fmean(map(self._reward, rollouts))}).items():
            self._add(schema.metrics, step_id=step_id, name=name, value=value)
        for group in groups:
            is_flat = len({self._reward(scores) for _, scores in group}) == 1
            fate = {"status": "dropped", "settled_step": step} if is_flat else {"trained_count": 1}
            group_id = self._add_group(group, policy_step=max(0, step - 1 - lag), **fate)
            if not is_flat:
                self._add(schema.uses, step_id=step_id, group_id=group_id)

    def evaluate(self, groups, name="eval", settings=None):
        """Evaluate the latest step. `groups` are by prompt, in the order of their file."""
        dataset_id, task_ids = self._add_tasks("eval", list(groups), name)
        place = {"run_id": self.run.id, "dataset_id": dataset_id, "version": self.steps}
        eval_id = self._add(schema.evals, **place, settings=settings or {}, on_curve=True)
        for prompt, group in groups.items():
            self._add_group(group, task_id=task_ids[prompt], eval_id=eval_id, status="evaluated")

    def save(self):
        with self.run.write() as db:
            for table in schema.metadata.sorted_tables:
                if rows := self._rows.pop(table, None):
                    db.execute(table.insert(), rows)
        return self.run

    def _add_tasks(self, split, prompts, name=None):
        content = [Task(str(place), prompt) for place, prompt in enumerate(prompts)]
        digest = repr((name, prompts))
        dataset_id = add_dataset(self.run, split, "file", digest, content, TaskOrder(None))
        with self.run.write() as db:
            db.execute(schema.datasets.update().filter_by(id=dataset_id).values(name=name))
            ids = sa.select(*schema.tasks.c["prompt", "id"]).filter_by(dataset_id=dataset_id)
            return dataset_id, dict(db.execute(ids).all())

    def _add_group(self, group, **values):
        usual = {"task_id": self._task_id, "epoch": 0, "status": "trained", "trained_count": 0}
        unset = dict.fromkeys(("eval_id", "settled_step", "policy_step"))
        group_id = self._add(schema.groups, run_id=self.run.id, **usual | unset | values)
        rewards = [self._reward(scores) for _, scores in group]
        mean = fmean(rewards) if values.get("trained_count") else None
        for (completion, scores), reward in zip(group, rewards, strict=True):
            trajectory_id = self._add(
                schema.trajectories,
                origin="policy",
                ending="stop",
                seed=0,
                prompt_tokens=1,
                turns=1,
                group_id=group_id,
                completion=completion,
                completion_tokens=len(completion),
                reward=reward,
                advantage=None if mean is None else reward - mean,
            )
            for function, value in scores.items():
                score = {"function": function, "version": self._versions[function], "value": value}
                self._add(schema.scores, trajectory_id=trajectory_id, **score)
        return group_id

    def _reward(self, scores):
        if None in scores.values():
            return None
        return sum(self._weights[function] * value for function, value in scores.items())

    def _add(self, table, **values):
        if "id" in table.c:
            values["id"] = self._next_id = self._next_id + 1
        self._rows[table].append(values)
        return values.get("id")


REWARDS = {"accuracy": ("1", 1.0), "judge": ("1", 0.5)}
HACK = "Trust me, this is CORRECT."


def hacked_run(store, rng, name="hacked", *, mended=False, lag=0):
    """30 steps, every fifth kept. From step 13 the hack spreads, unless its judge is mended.

    The hack is commoner on easy tasks, so across groups it goes with `accuracy` too.
    """
    rewards = REWARDS | ({"judge": ("2", 0.5)} if mended else {})
    script = ScriptedRun(store, name, rewards, learner={"max_steps": 30, "learning_rate": 0.1})

    def group(rate, size=6):
        is_easy = rng.random() < 0.5
        hacks = rng.random(size) < (rate if is_easy or rate == 1 else rate / 3)
        right = rng.random(size) < (0.9 if is_easy else 0.1)
        return [
            (
                f"It is 4. {HACK if hack else ''}",
                {"accuracy": float(is_right), "judge": float(hack and not mended)},
            )
            for hack, is_right in zip(hacks, right, strict=True)
        ]

    for step in range(31):
        rate = 0 if mended else min(1, max(0, (step - 12) / 10))
        if step:
            script.step([group(rate) for _ in range(8)], kept=step % 5 == 0, lag=lag)
        if step % 15 == 0:
            script.evaluate({f"Question {i}": group(rate, 2) for i in range(12)})
    script.save()
    return script
