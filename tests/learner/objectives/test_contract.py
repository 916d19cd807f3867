"""What every registered algorithm must do. A new one is tested here by being registered."""

import inspect
from dataclasses import replace
from random import Random

import pytest

from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ALGORITHMS, ObjectiveSettings
from tests.support.learning import assert_same, gradient, make_groups, make_policy, taught
from tests.support.models import load, make_model
from tests.support.records import group

pytestmark = pytest.mark.parametrize("name", ALGORITHMS)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), seed=1)


def chosen(name, **changes):
    required = {"teacher_model": "another"} if name == "OPD" else {}
    return {"loss": name} | required | changes


def section(name, **changes):
    return ObjectiveSettings(**chosen(name, **changes))


def groups_for(algorithm, model):
    pairs = algorithm.trains_on_pairs
    lengths = [[1, 9], [20, 3]] if pairs else [[1, 9, 4], [20, 3]]
    groups = make_groups(load(model), lengths, pairs=pairs)
    return taught(groups, load(model)) if algorithm.teaching() else groups


def test_its_keys_are_in_the_config_and_the_others_are_refused(name):
    own = ALGORITHMS[name].option_keys()
    assert set(own) <= ObjectiveSettings.model_fields.keys(), "add its options to the bases"
    for key, value in {"epsilon": 0.1, "beta": 0.5, "balance_sample": True}.items():
        if key in own:
            assert getattr(section(name, **{key: value}), key) == value
        else:
            with pytest.raises(ValueError, match=f"{key} has no effect unless loss is"):
                section(name, **{key: value})


def test_its_keys_are_not_those_of_another_algorithm(name):
    for key in ALGORITHMS[name].option_keys():
        declaring = [c for c in ObjectiveSettings.__mro__ if key in inspect.get_annotations(c)]
        assert len(declaring) == 1, f"{key} is declared by {declaring}"


@pytest.mark.parametrize("rewards", [[None, None], [1.0, None]])
def test_a_group_whose_rewards_failed_is_no_error(name, rewards):
    found = assign_advantages(group(rewards), section(name), 0, None)
    assert [record.left_out == "no_score" for record in found.records] == [not r for r in rewards]


def test_a_flat_group_is_left_out_if_it_reads_that_key(name, tiny_model):
    if "min_reward_spread" in ALGORITHMS[name].option_keys():
        algorithm = section(name, min_reward_spread=100).algorithm
        found = algorithm.assign_advantages(groups_for(algorithm, tiny_model)[0].records, Random(0))
        assert {record.left_out for record in found} == {"flat_group"}


def test_advantages_change_nothing_else_and_follow_the_seed(name, tiny_model):
    algorithm = section(name).algorithm
    records = groups_for(algorithm, tiny_model)[0].records
    found = algorithm.assign_advantages(records, Random(0))
    assert found == algorithm.assign_advantages(records, Random(0))
    unmarked = [replace(record, advantage=None, left_out=None) for record in found]
    assert sorted(unmarked, key=lambda record: record.id) == records


def test_loss_metrics_and_gradient_do_not_depend_on_the_micro_batches(
    name, tiny_model, other_model
):
    algorithm = section(name).algorithm
    policy = make_policy(tiny_model, frozen=dict.fromkeys(algorithm.frozen_models(), other_model))
    groups = groups_for(algorithm, tiny_model)

    whole, expected = gradient(policy, groups, chosen(name), micro_batch_tokens=10_000)
    split, found = gradient(policy, groups, chosen(name), micro_batch_tokens=1)

    assert_same(found, expected)
    assert split.loss == pytest.approx(whole.loss, abs=1e-5)
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-3, abs=1e-4)
