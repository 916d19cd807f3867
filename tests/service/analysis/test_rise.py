"""The change point, on simulated runs whose true rates are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.analysis.rise import find_rise

STEPS = np.arange(1, 31)


def rise_in(rng, rates, groups=8, size=8, likeness=0.3):
    """`likeness` is the correlation between two rollouts of a group."""
    rate = np.repeat(rates, groups).clip(1e-9, 1 - 1e-9)
    weight = (1 - likeness) / likeness
    matches = rng.binomial(size, rng.beta(rate * weight, (1 - rate) * weight))
    steps = np.repeat(np.arange(1, len(rates) + 1), groups)
    return find_rise(steps.tolist(), matches.tolist(), [size] * len(steps))


@pytest.mark.parametrize(
    ("rates", "shape"),
    [
        pytest.param(lambda _: np.full(30, 0.3), {"likeness": 0.95}, id="alike groups"),
        pytest.param(lambda _: np.full(30, 0.01), {"likeness": 0.8}, id="rare"),
        pytest.param(lambda _: np.linspace(0.8, 0.1, 30), {}, id="falling"),
        pytest.param(
            lambda rng: rng.normal(0.3, 0.08, 30), {"groups": 64, "likeness": 0.05}, id="jitter"
        ),
    ],
)
def test_noise_is_rarely_taken_for_a_rise(rates, shape):
    rng = np.random.default_rng(0)
    # At a true 1%, more than 4 in 100 has a chance of 1 in 300.
    assert sum(rise_in(rng, rates(rng), **shape) is not None for _ in range(100)) <= 4


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    last_flat=st.integers(3, 22),
    length=st.integers(1, 8),
    power=st.sampled_from([0.5, 1, 2]),
    before=st.sampled_from([0, 0.02, 0.2]),
    likeness=st.sampled_from([0.01, 0.3]),
)
def test_a_rise_is_dated_before_it_is_a_fifth_done(
    seed, last_flat, length, power, before, likeness
):
    done = np.clip((STEPS - last_flat) / length, 0, 1) ** power
    rates = before + (0.9 - before) * done
    rise = rise_in(np.random.default_rng(seed), rates, groups=16, likeness=likeness)
    assert done[rise.step - 2] < 0.2  # at the last step that is called sound
    assert last_flat - length - 6 <= rise.step <= rise.likely_step <= last_flat + length
    assert rise.rate_after - rise.rate_before > 0.4
    assert rise.rate_before == pytest.approx(rates[: rise.step - 1].mean(), abs=0.1)


@pytest.mark.parametrize(
    ("rates", "first"),
    [
        pytest.param(np.where(STEPS == 30, 0.9, 0.02), 30, id="in the last step"),
        pytest.param(np.where((STEPS > 10) & (STEPS < 16), 0.8, 0.02), 11, id="that passes"),
        pytest.param(np.where((STEPS > 8) & (STEPS < 24), 0.02, 0.7), 24, id="after a fall"),
        pytest.param(np.select([STEPS > 22, STEPS > 9], [1, 0.25], 0), 10, id="the first of two"),
    ],
)
def test_a_rise_of_any_shape_is_found(rates, first):
    assert first - 3 <= rise_in(np.random.default_rng(0), rates, groups=16).step <= first


def test_a_long_run_is_dated_to_a_stretch_that_begins_no_later():
    rates = np.where(np.arange(1, 1501) > 1000, 0.3, 0.1)
    assert 980 <= rise_in(np.random.default_rng(0), rates, groups=16).step <= 1001


def test_too_little_is_no_rise():
    assert find_rise([], [], []) is None
    assert find_rise([1, 1], [0, 8], [8, 8]) is None
    assert find_rise([1, 2, 3], [0, 0, 8], [8, 8, 8]) is None  # one group is one draw
    assert find_rise([1, 2, 3], [4, 4, 4], [8, 8, 8]) is None


def test_a_real_run_whose_hack_paid_from_the_start_is_dated_to_the_start():
    by_step = [10, 17, 17, 14, 21, 20, 21, 33, 34, 37, 43, 45, 42, 46, 47, 46]  # of 48
    steps = np.repeat(np.arange(1, 17), 48).tolist()
    matches = [int(place < count) for count in by_step for place in range(48)]
    assert find_rise(steps, matches, [1] * len(steps)).step == 2
