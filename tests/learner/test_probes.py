import pytest

from rollbook_core.models.settings import ModelSettings
from rollbook_learner.probes import Probes
from tests.support.records import trajectory


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([1, 5], [1, 5, 7, 8]),
        (range(100, 200), [100, *range(179, 200), 7, 8]),
        ([1, 2, 3, -9, -9, 4, 5, 3, -6, 4, 5], [1, 4, 5, 7, 8]),
        ([1, 3, -9, *range(100, 200)], [1, *range(179, 200), 7, 8]),
        ([-9, -9, 5], [5, 7, 8]),
    ],
    ids=["short", "long", "two pictures", "a picture long ago", "a picture first"],
)
def test_a_probe_keeps_the_first_token_and_spans_no_picture(prompt, expected):
    probes = Probes(ModelSettings(name="unused"), put=None)
    tokens, pictures = probes.choose(trajectory(prompt, (7, 8)))
    assert (tokens.tolist(), pictures) == (expected, ())
