"""The arithmetic of batch slots, without a store."""

import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_storage.queues.staleness import AdmittedGroup, StalenessBudget


@st.composite
def budgets(draw):
    uses, interval = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    staleness = (uses - 1) * interval + draw(st.integers(0, 3))
    return StalenessBudget(
        draw(st.integers(1, 4)), staleness, draw(st.integers(1, 12)), uses, interval
    )


@settings(max_examples=300)
@given(budgets(), st.integers(0, 2**32))
def test_in_any_order_of_events_every_group_is_trained_in_time_and_no_step_is_short(budget, seed):
    """Samplers lag, groups finish in any order, and some turn out flat."""
    chance, admitted, next_id, done = random.Random(seed), {}, 0, 0
    for _ in range(20_000):
        event = chance.random()
        unready = [group for group in admitted.values() if not group.ready]
        if event < 0.3:
            held = max(0, done - chance.choice([0, 0, 1, 3]))
            admissible = budget.admissible(list(admitted.values()), done, held)
            for _ in range(chance.randint(0, admissible)):
                admitted[next_id] = AdmittedGroup(next_id, held, False)
                next_id += 1
        elif event < 0.7 and unready:
            group = admitted.pop(chance.choice(unready).id)
            if chance.random() < 0.8:
                admitted[group.id] = replace(group, ready=True)
        elif batch := budget.choose_batch(list(admitted.values()), done, more_tasks=True):
            assert len(set(batch)) == budget.groups_per_step
            for group in [admitted.pop(group_id) for group_id in batch]:
                assert group.ready
                assert done - group.policy_step <= budget.max_staleness
                assert group.trained_step in (None, done + 1 - budget.retrained_interval)
                if (count := group.trained_count + 1) < budget.max_trained_count:
                    admitted[group.id] = replace(group, trained_count=count, trained_step=done + 1)
            if (done := done + 1) == budget.max_steps:
                break
            assert not any(budget.is_stale(group, done) for group in admitted.values())
    assert done == budget.max_steps
    assert all(group.trained_count for group in admitted.values())


def test_a_slow_group_is_skipped_until_its_last_batch_slot():
    budget, slow = StalenessBudget(2, 1, 10), AdmittedGroup(0, 0, False)
    first = [slow, *(AdmittedGroup(i, 0, True) for i in (1, 2, 3))]
    assert budget.choose_batch(first, 0, more_tasks=True) == [1, 2]
    second = [slow, AdmittedGroup(3, 0, True), AdmittedGroup(4, 1, True), AdmittedGroup(5, 1, True)]
    assert budget.choose_batch(second, 1, more_tasks=True) is None


def test_the_last_batch_of_the_data_may_be_short():
    budget, ready = StalenessBudget(4, 1, 10), AdmittedGroup(0, 0, True)
    assert budget.choose_batch([ready], 0, more_tasks=True) is None
    assert budget.choose_batch([ready, AdmittedGroup(1, 0, False)], 0, more_tasks=False) is None
    assert budget.choose_batch([ready], 0, more_tasks=False) == [0]
    assert budget.choose_batch([], 1, more_tasks=False) == []
