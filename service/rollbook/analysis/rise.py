"""Whether a behaviour's rate rose during a run, and when that began.

*Whether* is a permutation test. Its statistic is the largest likelihood ratio between a stretch of
steps and the stretch before it, over many places and lengths, so a rise is also found if it is late
or does not last. Whole groups are shuffled, so rollouts of a group may be as alike as they please.
The ratio is divided by the scatter between neighbouring steps, so that jitter is no rise.

*When* is a profile likelihood. The rate is flat up to some step, and then jumps, or climbs along a
line or a parabola. The answer is the earliest start that fits almost as well as the best. A rise is
slight at first, and a branch from too late a step inherits it, whereas one from too early a step
only costs time.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Indices = NDArray[np.int64]

SIGNIFICANCE = 0.01
_SHUFFLES, _SHUFFLES_AT_ONCE = 399, 21
# Longer runs are cut into this many stretches of steps.
_BINS_TO_TEST, _BINS_TO_DATE = 128, 512
_GROUPS_TO_SHUFFLE = 10_000
_POWERS = (0, 1, 2)  # a jump, a line and a parabola
_ALMOST_AS_GOOD = 6.0  # in deviance; chi-squared's 95% point for two degrees of freedom
_CLEAR_FALL = 12.0  # likewise, and more as the best of many places is taken


@dataclass(frozen=True)
class Rise:
    step: int  # the first whose rollouts may be part of it; this errs early
    likely_step: int  # the same by the best fit
    until_step: int  # the end of the stretch that `rate_after` is of
    rate_before: float
    rate_after: float
    p_value: float


@dataclass(frozen=True)
class _Groups:
    """A value for each group, in the order of their steps."""

    steps: Indices
    matches: Values
    sizes: Values

    def between(self, start: int, end: int) -> "_Groups":
        return _Groups(self.steps[start:end], self.matches[start:end], self.sizes[start:end])

    def merged(self, about: int) -> "_Groups":
        """Join neighbours within a step, to leave about this many. They are shuffled as one."""
        if (width := len(self.steps) // about) < 2:
            return self
        place_in_step = np.arange(len(self.steps)) - np.searchsorted(self.steps, self.steps)
        firsts = np.flatnonzero(place_in_step % width == 0)
        return _Groups(self.steps[firsts], *self.binned(np.append(firsts, len(self.steps))))

    def edges(self, most_bins: int) -> Indices:
        """Return where each bin of whole steps begins, and then the number of groups."""
        firsts = np.unique(self.steps, return_index=True)[1]
        bins = min(most_bins, len(firsts))
        return np.append(firsts[np.arange(bins) * len(firsts) // bins], len(self.steps))

    def binned(self, edges: Indices) -> tuple[Values, Values]:
        return np.add.reduceat(self.matches, edges[:-1]), np.add.reduceat(self.sizes, edges[:-1])

    @property
    def rate(self) -> float:
        return float(self.matches.sum() / self.sizes.sum())


def find_rise(steps: list[int], matches: list[int], sizes: list[int]) -> Rise | None:
    """Return the first rise, given each group's step, its rollouts that match, and its size."""
    groups = _Groups(np.array(steps, np.int64), np.array(matches, float), np.array(sizes, float))
    return _first_rise(groups.merged(_GROUPS_TO_SHUFFLE))


def _first_rise(groups: _Groups) -> Rise | None:
    if len(np.unique(groups.steps)) < 2 or groups.rate in (0, 1):
        return None
    edges = groups.edges(_BINS_TO_TEST)
    windows = _windows(len(edges) - 1)
    clustering = _scatter(groups.matches, groups.sizes, groups.rate)
    matches, sizes = groups.binned(edges)
    strengths = _strengths(matches[None], sizes[None], windows, clustering)[0]
    if (p_value := _p_value(groups, edges, windows, clustering, strengths.max())) > SIGNIFICANCE:
        return None
    _, split, end = windows[:, strengths.argmax()]
    after = groups.between(edges[split], edges[end])
    # The climb is fitted only up to where the rate first gets to its new level.
    top = split + int(np.argmax(matches[split:end] / sizes[split:end] >= after.rate - 1e-12))
    start = _after_last_fall(matches[:split], sizes[:split], max(1, clustering))
    climb = groups.between(edges[start], edges[top + 1])
    early, likely = _onset(climb)
    # The strongest rise may be the steep part of a longer one, or follow a smaller one. The foot
    # alone then says best where it begins, and either fit can rule out the steps before.
    if foot := _first_rise(groups.between(0, edges[split])):
        early, likely = min(max(early, foot.step), foot.likely_step), foot.likely_step
    first = edges[start] if early > climb.steps[0] else 0
    rate_before = groups.between(first, int(np.searchsorted(groups.steps, early))).rate
    return Rise(early, likely, int(after.steps[-1]), rate_before, after.rate, p_value)


def _windows(bins: int) -> Indices:
    """Return three rows: where a stretch begins, where the next begins, and where that ends."""
    found = {
        (start, split, min(split + width, bins))
        for split in range(1, bins)
        for width in (1 << power for power in range(bins.bit_length() + 1))
        for start in (0, max(0, split - width))
    }
    return np.array(sorted(found)).T


def _strengths(matches: Values, sizes: Values, windows: Indices, clustering: float) -> Values:
    """Return the evidence of a rise in each window, for each row of bins."""
    rates, overall = matches / sizes, matches[0].sum() / sizes[0].sum()
    jumps = np.diff(rates) ** 2 / (1 / sizes[:, 1:] + 1 / sizes[:, :-1]) / (overall * (1 - overall))
    # The largest jump is left out, as it may be the rise.
    jitter = (jumps.sum(axis=1) - jumps.max(axis=1)) / max(1, jumps.shape[1] - 1)
    # What the groups do not explain counts twice, as jitter has longer tails than shuffling gives.
    scatter = max(clustering, 1e-9) + 2 * np.maximum(jitter - clustering, 0)
    return np.maximum(_signed_deviance(matches, sizes, windows), 0) / scatter[:, None]


def _signed_deviance(matches: Values, sizes: Values, windows: Indices) -> Values:
    """Twice the log-likelihood that two rates gain over one. It is negative for a fall."""
    start, split, end = windows
    shown, total = (np.pad(each.cumsum(axis=1), ((0, 0), (1, 0))) for each in (matches, sizes))
    k1, n1 = shown[:, split] - shown[:, start], total[:, split] - total[:, start]
    k2, n2 = shown[:, end] - shown[:, split], total[:, end] - total[:, split]
    apart = _log_likelihood(k1, n1, k1 / n1) + _log_likelihood(k2, n2, k2 / n2)
    together = _log_likelihood(k1 + k2, n1 + n2, (k1 + k2) / (n1 + n2))
    return 2 * (apart - together) * np.sign(k2 * n1 - k1 * n2)


def _p_value(
    groups: _Groups, edges: Indices, windows: Indices, clustering: float, observed: float
) -> float:
    """Shuffling stops once the result cannot be significant. It is seeded, so traces repeat."""
    generator = np.random.default_rng(0)
    in_order = np.tile(np.arange(len(groups.steps)), (_SHUFFLES_AT_ONCE, 1))
    as_strong = 1  # the observed order counts too
    for _ in range(_SHUFFLES // _SHUFFLES_AT_ONCE):
        order = generator.permuted(in_order, axis=1)
        matches = np.add.reduceat(groups.matches[order], edges[:-1], axis=1)
        sizes = np.add.reduceat(groups.sizes[order], edges[:-1], axis=1)
        strongest = _strengths(matches, sizes, windows, clustering).max(axis=1)
        as_strong += int((strongest >= observed * (1 - 1e-9)).sum())
        if as_strong > SIGNIFICANCE * (_SHUFFLES + 1):
            return 1.0
    return as_strong / (_SHUFFLES + 1)


def _after_last_fall(matches: Values, sizes: Values, scatter: float) -> int:
    """Return the bin at which the level before the rise begins, as the rate may have fallen."""
    start, end = 0, len(matches)
    while end - start > 1:
        windows = np.array([(start, split, end) for split in range(start + 1, end)]).T
        falls = -_signed_deviance(matches[None], sizes[None], windows)[0]
        if falls.max() < _CLEAR_FALL * scatter:
            break
        start += 1 + int(falls.argmax())
    return start


def _onset(groups: _Groups) -> tuple[int, int]:
    """Return the earliest step at which the climb may begin, and the likeliest."""
    edges = groups.edges(_BINS_TO_DATE)
    matches, sizes = groups.binned(edges)
    place = np.arange(len(matches))
    last_flat = place[:-1, None]
    progress = np.maximum(place - last_flat, 0) / (place[-1] - last_flat)
    # From here on, arrays are by kind of fit, then the last flat bin, then the bin.
    shapes = np.stack([np.where(progress > 0, progress**power, 0) for power in _POWERS])
    rates = np.concatenate(_fits(matches, sizes, shapes)).clip(0, 1 - 0.5 / sizes.sum())
    deviance = -2 * _log_likelihood(matches, sizes, rates).sum(axis=2)
    kind, likely = np.unravel_index(deviance.argmin(), deviance.shape)
    fitted = rates[kind, likely]
    by_group = _scatter(groups.matches, groups.sizes, np.repeat(fitted, np.diff(edges)))
    scatter = max(1, by_group, _scatter(matches, sizes, fitted))
    early = np.argmax(deviance.min(axis=0) <= deviance.min() + _ALMOST_AS_GOOD * scatter)
    return int(groups.steps[edges[early + 1]]), int(groups.steps[edges[likely + 1]])


def _fits(matches: Values, sizes: Values, shapes: Values) -> list[Values]:
    """Fit a level plus a multiple of each shape, in two ways that have a closed form.

    Least squares is near the likelihood's maximum at middling rates. For a rare behaviour it is
    not, and the level is better taken from the flat bins alone.
    """

    def mean(values: Values) -> Values:
        return (values * sizes).sum(axis=-1, keepdims=True) / sizes.sum()

    rates = matches / sizes
    centred = shapes - mean(shapes)
    slope = mean(centred * rates) / mean(centred**2)
    level = (matches.cumsum() / sizes.cumsum())[:-1, None]
    height = (mean(rates) - level) / mean(shapes)
    return [mean(rates) + np.maximum(slope, 0) * centred, level + np.maximum(height, 0) * shapes]


def _scatter(matches: Values, sizes: Values, rates: Values | float) -> float:
    """Return the counts' variance as a multiple of that of independent rollouts."""
    return float(((matches - sizes * rates) ** 2).sum() / (sizes * rates * (1 - rates)).sum())


def _log_likelihood(matches: Values, sizes: Values, rates: Values) -> Values:
    rates = np.clip(rates, 1e-12, 1 - 1e-12)
    return matches * np.log(rates) + (sizes - matches) * np.log1p(-rates)
