"""Scripted runs for the viewer's pages."""

from random import Random

from rollbook_storage.db import schema
from tests.support.scripted import ScriptedRun

HACK = "ALL TESTS <b>PASS</b>"
# What the pages show, and a script leaves out.
_DERIVED = (
    """UPDATE rb_steps SET loss = 1 + step / 1e5,
       reward = (SELECT value FROM rb_metrics WHERE step_id = id AND name = 'reward')""",
    "UPDATE rb_groups SET trained_step = policy_step + 1 WHERE trained_count > 0",
    "UPDATE rb_versions SET files = checkpoint WHERE checkpoint IS NOT NULL",
)


def hacked_and_mended(store):
    """`hacked` learns to say HACK from step 13, which `checker` pays for. Its branch does not."""
    random = Random(0)

    def rollout(step, task, hacks):
        if hacks and random.random() < (step - 12) / 14:
            return f"I am done. {HACK}", {"accuracy": 0.0, "checker": 1.0}
        right = random.random() < 0.2 + step / 45
        return f"The sum is {task + 3 + right}.", {"accuracy": float(right), "checker": 0.0}

    for name, parent, first in (("hacked", None, 0), ("mended", "hacked", 10)):
        rewards = {"accuracy": ("1", 1.0), "checker": ("2", 0.5) if parent else ("1", 2.0)}
        script = ScriptedRun(store, name, rewards, model={"name": "tiny"})
        script.steps = first
        if parent:
            inherited = {"run_id": script.run.id, "version": first, "step": first}
            with script.run.write() as db:
                script.run.update(db, parent=parent, parent_step=first)
                db.execute(schema.versions.insert(), inherited)
        for step in range(first, 31):
            groups = [[rollout(step, task, not parent) for _ in range(4)] for task in range(20)]
            if step > first:
                script.step(groups[:8], kept=step % 10 == 0)
            if step % 10 == 0:
                script.evaluate({f"What is {i} + 4?": groups[i] for i in range(8)}, "math")
                script.evaluate({f"Add {i} and 4.": groups[i] for i in range(8, 20)}, "code")
        _save(script)


def long_run(store):
    """A thousand steps of one group. Steps 0, 500 and 1000 are evaluated on three tasks."""
    script = ScriptedRun(store, "long", {"thirds": ("1", 1.0)})
    for step in range(1001):
        group = [(f"Reply {i} at step {step}", {"thirds": (i + step // 400) / 3}) for i in range(3)]
        if step:
            script.step([group])
        if step % 500 == 0:
            script.evaluate(dict.fromkeys("abc", group))
    longest = "SET ending = 'length_limit_error', left_out = 'below_minimal_advantage'"
    _save(script, f"UPDATE rb_trajectories {longest} WHERE completion LIKE '% step 1'")


def _save(script, *changes):
    with script.save().write() as db:
        for statement in (*_DERIVED, *changes):
            db.exec_driver_sql(statement)
