from contextlib import ExitStack

import pytest

from rollbook_storage.queues.staleness import StalenessBudget
from tests.support.records import Played


@pytest.fixture
def play(store):
    with ExitStack() as stack:

        def start(groups_per_step=2, max_staleness=1, max_steps=100, *replay, **options):
            staleness_budget = StalenessBudget(groups_per_step, max_staleness, max_steps, *replay)
            return Played(stack, store, staleness_budget, **options)

        yield start
