"""Evaluations of a simulated run, with the scores that a test chooses."""

from rollbook_core.types import Score, Task, Verdict
from rollbook_storage.queues import evals
from rollbook_storage.queues.sampling import SamplingQueue
from rollbook_storage.queues.tasks import add_dataset
from tests.support.records import trajectory


def held_out_sets(played, **sizes):
    """Begin the run's curves with sets of these names and sizes, and return their ids."""
    sets = {}
    for name, size in sizes.items():
        tasks = [Task(str(i), f"{name} {i}") for i in range(size)]
        sets[name] = add_dataset(played.run, "eval", f"{name}.jsonl", name, tasks, played.order)
    evals.start_curve(played.run, sets, {})
    return sets


def verdict(**values):
    scores = tuple(Score(function, "1", value) for function, value in values.items())
    applied = [value for value in values.values() if value is not None]
    return Verdict(sum(applied) if applied else None, scores)


def evaluate(played, dataset_id, table, rollout=dict, *, version=None):
    """Evaluate a version. `table` has a list for each task, of verdicts or plain rewards."""
    version = played.version.number if version is None else version
    eval_id = evals.request_eval(played.run, dataset_id, version)
    sampler = SamplingQueue(played.new_session("sampler"), None, played.order)
    size = len(table[0])
    sampler.submit(
        {
            work.lease: [trajectory(version=version, **rollout()) for _ in work.slots]
            for work in sampler.claim(version, len(table) * size, 2, size)
        }
    )
    verdicts = {
        lease: {
            record.id: each if isinstance(each, Verdict) else verdict(f=each)
            for record, each in zip(group.records, table[group.position], strict=True)
        }
        for lease, group in played.rewarder.claim(len(table)).items()
    }
    played.rewarder.submit(verdicts)
    return eval_id
