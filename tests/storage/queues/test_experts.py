"""A mixture's experts in the store: exact, small, and only where a learner will use them."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest

from rollbook_core.types import Opening, Task
from rollbook_storage import trajectory_format
from rollbook_storage.queues.tasks import add_dataset
from tests.support.records import trajectory

PROMPT, REPLY, LAYERS, K = 200, 20, 48, 8


def routed(seed, count=128, shared=PROMPT, **changes):
    """All have the same experts in their first `shared` tokens."""
    scores = np.random.default_rng(seed).random((PROMPT + REPLY - 1, LAYERS, count))
    scores[:shared] = np.random.default_rng(0).random((shared, LAYERS, count))
    experts = np.sort(scores.argpartition(K)[..., :K]).astype(np.min_scalar_type(count - 1))
    plain = trajectory(range(PROMPT), range(REPLY), **changes)
    return replace(plain, rows=(replace(plain.rows[0], experts=experts),))


def test_a_group_gets_its_experts_back_and_an_evaluation_stores_none(play):
    played = play(1, 1, 9)
    held_out = add_dataset(played.run, "eval", "e.jsonl", "e", [Task("1", "?")], played.order)
    played.fill()
    played.commit(eval_dataset_id=held_out)
    group = [routed(1), routed(2), routed(3, shared=7), routed(4, origin="reference"), routed(5)]
    splits = {work.lease: work.split for work in played.claim()}
    played.sampler.submit(dict.fromkeys(splits, group))
    split_of = {lease.group_id: split for lease, split in splits.items()}
    assert set(split_of.values()) == {"train", "eval"}
    for found in played.rewarder.claim(1000).values():
        for record, given in zip(found.records, group, strict=True):
            is_kept = split_of[found.id] == "train" and given.origin == "policy"
            expected = given.rows[0].experts if is_kept else None
            np.testing.assert_array_equal(record.trajectory.rows[0].experts, expected)


@pytest.mark.parametrize(("count", "bits"), [(128, 5.6), (384, 10.5)])
def test_a_prompts_experts_are_stored_once_in_few_bits(count, bits):
    first, second = routed(1, count), routed(2, count)
    plain = len(trajectory_format.encode(trajectory(range(PROMPT), range(REPLY))))
    whole, chained = trajectory_format.encode(first), trajectory_format.encode(second, first)
    assert 8 * (len(whole) - plain) < bits * first.rows[0].experts.size
    assert len(chained) - plain < (len(whole) - plain) / 10
    experts = second.rows[0].experts
    with_first, alone = (trajectory_format.decode(chained, each).rows[0] for each in (first, None))
    np.testing.assert_array_equal(with_first.experts, experts, strict=True)
    np.testing.assert_array_equal(alone.experts, experts[PROMPT:])


def test_a_dense_row_and_a_hinted_one_are_stored_as_ever():
    hinted = routed(1)
    hinted = replace(hinted, rows=(replace(hinted.rows[0], unhinted=Opening(2, np.arange(1))),))
    for each in (trajectory(), hinted):
        record = msgpack.unpackb(trajectory_format.encode(each))
        assert (record["format"], [*record["rows"][0]]) == (1, ["tokens", "spans", "unhinted"])
