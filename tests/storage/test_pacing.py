import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_storage.queues.staleness import AdmittedGroup, StalenessBudget


@st.composite
def paces(draw):
    uses, interval = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    staleness = (uses - 1) * interval + draw(st.integers(0, 3))
    return StalenessBudget(
        draw(st.integers(1, 4)), staleness, draw(st.integers(1, 12)), uses, interval
    )


@settings(max_examples=300)
@given(paces(), st.integers(0, 2**32))
def test_in_any_order_of_events_every_group_is_trained_in_time_and_no_step_is_short(
    staleness_budget, seed
):
    """Samplers lag, groups finish in any order, and some turn out flat."""
    chance, seated, admitted, done = random.Random(seed), {}, 0, 0
    for _ in range(20_000):
        event = chance.random()
        unready = [group for group in seated.values() if not group.ready]
        if event < 0.3:
            held = max(0, done - chance.choice([0, 0, 1, 3]))
            for _ in range(
                chance.randint(0, staleness_budget.room(list(seated.values()), done, held))
            ):
                seated[admitted], admitted = AdmittedGroup(admitted, held, False), admitted + 1
        elif event < 0.7 and unready:
            group = seated.pop(chance.choice(unready).id)
            if chance.random() < 0.8:
                seated[group.id] = replace(group, ready=True)
        elif batch := staleness_budget.batch(list(seated.values()), done, more_tasks=True):
            assert len(set(batch)) == staleness_budget.groups_per_step
            for group in [seated.pop(group_id) for group_id in batch]:
                assert group.ready
                assert done - group.policy_step <= staleness_budget.max_staleness
                assert group.trained_step in (None, done + 1 - staleness_budget.retrained_interval)
                if (count := group.trained_count + 1) < staleness_budget.max_trained_count:
                    seated[group.id] = replace(group, trained_count=count, trained_step=done + 1)
            if (done := done + 1) == staleness_budget.max_steps:
                break
            assert not any(staleness_budget.is_stale(group, done) for group in seated.values())
    assert done == staleness_budget.max_steps
    assert all(group.trained_count for group in seated.values())


def test_a_slow_group_is_passed_over_until_its_last_seat():
    staleness_budget, slow = StalenessBudget(2, 1, 10), AdmittedGroup(0, 0, False)
    first = [slow, *(AdmittedGroup(i, 0, True) for i in (1, 2, 3))]
    assert staleness_budget.batch(first, 0, more_tasks=True) == [1, 2]
    second = [slow, AdmittedGroup(3, 0, True), AdmittedGroup(4, 1, True), AdmittedGroup(5, 1, True)]
    assert staleness_budget.batch(second, 1, more_tasks=True) is None


def test_the_last_batch_of_the_data_may_be_short():
    staleness_budget, ready = StalenessBudget(4, 1, 10), AdmittedGroup(0, 0, True)
    assert staleness_budget.batch([ready], 0, more_tasks=True) is None
    assert staleness_budget.batch([ready, AdmittedGroup(1, 0, False)], 0, more_tasks=False) is None
    assert staleness_budget.batch([ready], 0, more_tasks=False) == [0]
    assert staleness_budget.batch([], 1, more_tasks=False) == []
