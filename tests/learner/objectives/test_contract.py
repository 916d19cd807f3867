"""What every registered algorithm must do. A new one is tested here by being registered."""

from dataclasses import replace
from random import Random

import pytest

from rollbook_learner.objectives.settings import ALGORITHMS, ObjectiveSettings
from tests.support.learning import assert_same, gradient, make_groups, make_policy
from tests.support.models import load, make_model

pytestmark = pytest.mark.parametrize("name", ALGORITHMS)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), seed=1)


def groups_for(algorithm, model):
    pairs = algorithm.trains_on_pairs
    return make_groups(
        load(model), [[1, 9], [20, 3]] if pairs else [[1, 9, 4], [20, 3]], pairs=pairs
    )


def test_its_keys_are_in_the_config_and_the_others_are_refused(name):
    own = ALGORITHMS[name].option_keys()
    assert set(own) <= ObjectiveSettings.model_fields.keys(), "add its options to the bases"
    for key, value in {"epsilon": 0.1, "beta": 0.5, "balance_sample": True}.items():
        if key in own:
            assert getattr(ObjectiveSettings(loss=name, **{key: value}), key) == value
        else:
            with pytest.raises(ValueError, match=f"{key} has no effect unless loss is"):
                ObjectiveSettings(loss=name, **{key: value})


def test_advantages_change_nothing_else_and_follow_the_seed(name, tiny_model):
    algorithm = ObjectiveSettings(loss=name).algorithm
    records = groups_for(algorithm, tiny_model)[0].records
    found = algorithm.assign_advantages(records, Random(0))
    assert found == algorithm.assign_advantages(records, Random(0))
    unmarked = [replace(record, advantage=None, left_out=None) for record in found]
    assert sorted(unmarked, key=lambda record: record.id) == records


def test_loss_metrics_and_gradient_do_not_depend_on_the_micro_batches(
    name, tiny_model, other_model
):
    algorithm = ObjectiveSettings(loss=name).algorithm
    policy = make_policy(tiny_model, frozen=dict.fromkeys(algorithm.frozen_models(), other_model))
    groups = groups_for(algorithm, tiny_model)

    whole, expected = gradient(policy, groups, {"loss": name}, micro_batch_tokens=10_000)
    split, found = gradient(policy, groups, {"loss": name}, micro_batch_tokens=1)

    assert_same(found, expected)
    assert split.loss == pytest.approx(whole.loss, abs=1e-5)
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-3, abs=1e-4)
