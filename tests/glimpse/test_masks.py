"""Boxes, selection and losses, against worked values."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.data.rows import BadRowError
from rollbook_core.types import Grid, Pruning, Task
from rollbook_glimpse.fusers import DummyFuser
from rollbook_glimpse.masks import Prompt, box_mask, boxes_of, select
from rollbook_glimpse.settings import GlimpseObjectiveSettings, GlimpseSettings
from rollbook_glimpse.training.objective import box_metrics, loc_losses
from rollbook_storage import trajectory_format
from tests.support.records import trajectory

CHANCES = [0.9, 0.8, 0.6, 0.1]


def cells(boxes, grid=Grid("", 4, 4)):  # noqa: B008
    return {tuple(cell) for cell in grid.cells()[box_mask(boxes, [grid])].tolist()}


def kept(keep_probs, cap=None, grids=None, **settings):
    images = [(None, [grid]) for grid in grids or [Grid("", len(keep_probs), 1)]]
    mask = select(
        np.float32(keep_probs), Prompt([], (), [], images), GlimpseSettings(**settings), cap
    )
    return set(np.flatnonzero(mask).tolist())


def task(boxes, **columns):
    return Task("t", "?", columns={"bboxes": boxes, "image_paths": ["a.png"]} | columns)


def test_a_box_marks_the_cells_that_it_reaches_with_both_ends():
    assert cells([[0.3, 0.3, 0.45, 0.45]]) == {(1, 1)}
    assert cells([[0, 0, 0.5, 0.5]]) == {(row, column) for row in range(3) for column in range(3)}
    assert len(cells([[0, 0, 1, 1]])) == 16
    assert cells([[0.8, 0, 0.9, 0.1], [1, 1, 1, 1]]) == {(0, 3), (3, 3)}


def test_tokens_come_tile_by_tile():
    assert np.flatnonzero(box_mask([[0.6, 0, 0.9, 0.2]], [Grid("", 4, 2, 2)])).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (task([[0.5, 0, 0.4, 1]]), "reversed"),
        (task([[0, 0.9, 1, 0.1]]), "reversed"),
        (task([[20, 10, 120, 60]]), "outside its image"),
        (task([[-0.5, 0, 1, 1]]), "outside its image"),
        (task([[0, 0, 1]]), "bboxes"),
        (task([[0, 0, 1, float("nan")]]), "bboxes"),
        (task("everywhere"), "not a list"),
        (task([[0, 0, 1, 1]], bbox_type="xyxy"), "not normalised"),
        (task([[0, 0, 1, 1]], image_paths=["a", "b"]), "exactly one image"),
    ],
)
def test_an_unusable_box_is_named(bad, reason):
    with pytest.raises(BadRowError, match=reason):
        boxes_of(bad)


def test_a_small_overshoot_is_clamped_and_a_table_cell_is_read():
    assert boxes_of(task("[[-0.02, 0.5, 1.04, 1]]")) == [[0, 0.5, 1, 1]]
    assert boxes_of(task(None)) == boxes_of(task([])) == []


def test_selection_applies_the_threshold_the_cap_the_minimum_and_then_the_anchors():
    assert [kept(CHANCES, cap) for cap in (None, 0.5, 0.1)] == [{0, 1, 2}, {0, 1}, {0}]
    assert kept(CHANCES, reduce_threshold=0.85) == {0}
    assert kept([0.1, 0.3, 0.2], min_remain_num=2) == {1, 2}
    middle, grid = [0, 0.9, 0, 0, 0, 0], Grid("", 3, 2)
    for anchor, place in {"tl": 0, "tr": 2, "bl": 3, "br": 5}.items():
        assert kept(middle, 0.2, [grid], anchor_positions=[anchor]) == {1, place}
    assert kept(middle + [0] * 6, None, [grid, grid], anchor_positions=["br"]) == {1}
    assert len(kept([0.9] * 100, 0.29)) == 29


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=30), st.floats(0.01, 1))
def test_the_best_tokens_are_kept_within_the_cap(keep_probs, cap):
    chosen = kept(keep_probs, cap)
    assert 1 <= len(chosen) <= max(1, cap * len(keep_probs) + 1e-6)
    dropped = [chance for place, chance in enumerate(keep_probs) if place not in chosen]
    assert min(keep_probs[place] for place in chosen) >= max(dropped, default=0)


@pytest.mark.parametrize(
    ("name", "value"), [("DiceLoss", 0.5), ("BCELoss", 0.693147), ("MaskLoss", 0.569315)]
)
def test_the_box_losses_have_their_worked_values(name, value):
    settings, target = GlimpseObjectiveSettings(loc_loss_class=name), torch.tensor([1.0, 1, 0, 0])
    losses = loc_losses(torch.zeros(2, 4), target, settings)
    assert losses.tolist() == pytest.approx([value] * 2, abs=1e-6)


def test_box_metrics_pool_counts_and_are_zero_without_any():
    said, wanted = torch.tensor([[1, 1, 1, 0, 0], [1, 0, 0, 1, 0]]).bool()
    assert list(box_metrics(said, wanted).values()) == [1 / 3, 1 / 2, 2 / 5, 1 / 4]
    assert set(box_metrics(said & False, wanted & False).values()) == {0}


def test_the_dummy_fusers_values_are_chances_and_not_logits():
    attention = torch.tensor([[1.0, 1], [2, 2], [5, 5]]).log()
    keep_probs = DummyFuser(None)(attention, None).sigmoid()
    assert keep_probs[0].tolist() == pytest.approx([0, 0.25, 1], abs=1e-5)
    assert DummyFuser(None)(torch.ones(3, 2), None).isfinite().all()


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_a_mask_is_stored_with_its_row_and_other_rows_are_stored_as_before(bits):
    plain = trajectory([1, 2], [3])
    mask = Pruning(np.array(bits), (Grid("d", len(bits), 1),), "boxes")
    pruned = replace(plain, rows=(replace(plain.rows[0], pruning=mask),))
    found = trajectory_format.decode(trajectory_format.encode(pruned)).rows[0].pruning
    assert (found.kept.tolist(), found.grids, found.source) == (bits, mask.grids, "boxes")
    assert set(msgpack.unpackb(trajectory_format.encode(plain))["rows"][0]) == {
        "tokens",
        "spans",
        "unhinted",
    }
    assert trajectory_format.decode(trajectory_format.encode(plain)).rows[0].pruning is None
