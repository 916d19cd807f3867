"""A trajectory as bytes."""

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.errors import StoreError
from rollbook_core.types import Row, Sampling, Span
from rollbook_storage import trajectory_format
from tests.support.records import trajectory

ANY_TEXT = st.text(st.characters(exclude_categories=()))


@given(ANY_TEXT, st.lists(st.floats(max_value=0, width=32), min_size=1, max_size=9), st.booleans())
def test_a_trajectory_survives_its_payload_exactly(text, logprobs, with_top):
    count = len(logprobs)
    top = np.arange(count * 2).reshape(count, 2)
    spans = (
        Span(
            2, 7, np.array(logprobs, np.float32), "formaterror", *([top, -top] if with_top else [])
        ),
        Span(3 + count, 8, np.array([-0.5], np.float32), "dropped"),
    )
    row = Row(np.arange(150_000, 150_004 + count, dtype=np.int32), spans)
    settings = Sampling(9, 0.6, top_k=3, stop_token_ids=(2, 5))
    before = trajectory(rows=(row, row), completion=text, sampling=settings, seed=2**63 - 1)

    after = trajectory_format.decode(trajectory_format.encode(before))

    assert (after.completion, after.sampling, after.seed) == (text, settings, 2**63 - 1)
    for new in after.rows:
        np.testing.assert_array_equal(new.tokens, row.tokens)
        np.testing.assert_equal([vars(s) for s in new.spans], [vars(s) for s in spans])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"format": 2, "rows": "laid out anew"}, r"newer Rollbook \(format 2;.*Upgrade"),
        ({"format": 0}, "unknown format 0"),
        ({"format": "1"}, "unknown format '1'"),
        ({"rows": []}, "unknown format None"),
        ([1], "unknown format None"),
    ],
)
def test_a_payload_of_another_format_is_refused_by_its_number(record, message):
    with pytest.raises(StoreError, match=message):
        trajectory_format.decode(msgpack.packb(record))
