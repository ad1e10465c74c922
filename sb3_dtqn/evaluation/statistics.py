"""Statistics for a handful of seeds on several games (Agarwal et al., arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Scores = Sequence[Sequence[float]]  # for each game, one score for each seed
Statistic = Callable[[Sequence[Any]], np.ndarray]  # for each game (..., seeds) -> (...)

MIN_SEEDS = 3  # resampling two seeds can only give one, the other or their mean
RESAMPLES = 5_000
_BAND_RESAMPLES = 1_000  # fewer, since a band is only drawn, and has hundreds of points


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def standard_error(scores: Sequence[float]) -> float | None:
    """The standard error of the mean of these seeds' scores, or ``None`` for a single seed."""
    return float(stats.sem(scores)) if len(scores) > 1 else None


def balanced_iqm(games: Sequence[Any]) -> np.ndarray:
    """The interquartile mean, weighted so that a game with more seeds than another counts no more than it."""
    runs, seeds = np.concatenate(games, axis=-1), np.array([np.shape(game)[-1] for game in games])
    order, total = runs.argsort(axis=-1), seeds.sum()
    weights = np.repeat(seeds.mean() / seeds, seeds)[order]  # all 1 where the games have equally many seeds
    kept = np.diff(weights.cumsum(axis=-1).clip(total // 4, total - total // 4), prepend=total // 4, axis=-1)
    return np.average(np.take_along_axis(runs, order, axis=-1), weights=kept, axis=-1)


def iqm_lead(first: Scores, second: Scores) -> Estimate | None:
    """How far the balanced IQM of ``first`` is above that of ``second``. ``None`` when a game has too few seeds.

    With few seeds, a percentile bootstrap would name a false winner far more often than one time in twenty. So this is
    Welch's interval, from the bootstrap's standard errors and the degrees of freedom of a single game.
    """
    seeds = [min(map(len, scores), default=0) for scores in (first, second)]
    if min(seeds) < MIN_SEEDS:
        return None
    errors = [_resample(scores, balanced_iqm).standard_error for scores in (first, second)]
    variances = [error**2 * n / (n - 1) for error, n in zip(errors, seeds, strict=True)]
    spread = sum(variance**2 / (n - 1) for variance, n in zip(variances, seeds, strict=True))
    freedom = sum(variances) ** 2 / spread if spread else min(seeds) - 1
    lead, margin = balanced_iqm(first) - balanced_iqm(second), stats.t.ppf(0.975, freedom) * sum(variances) ** 0.5
    return Estimate(float(lead), float(lead - margin), float(lead + margin))


def probability_of_improvement(first: Scores, second: Scores) -> Estimate | None:
    """How likely a run of ``first`` is to beat one of ``second`` on a random game. A tie counts half."""

    def probability(games: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(games[: len(first)], games[len(first) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
        return (1 + np.mean(signs, axis=0)) / 2

    return bootstrap([*first, *second], probability)


def performance_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, and its 95% band: (3, thresholds). Every game counts alike."""
    return mean_band([np.asarray(game)[:, None] > thresholds for game in scores])


def mean_band(games: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of curves, and its 95% band at each point. For each game (seeds, points) -> (3, points)."""
    random, resampled = np.random.default_rng(0), np.zeros((_BAND_RESAMPLES, games[0].shape[1]))
    for curves in games:
        seeds = len(curves)
        resampled += random.multinomial(seeds, np.full(seeds, 1 / seeds), _BAND_RESAMPLES) / seeds @ curves
    mean = np.mean([curves.mean(axis=0) for curves in games], axis=0)
    return np.vstack([mean, np.percentile(resampled / len(games), [2.5, 97.5], axis=0)])


def bootstrap(scores: Scores, statistic: Statistic) -> Estimate | None:
    """The statistic with its percentile interval. ``None`` when a game has too few seeds."""
    if not scores or min(map(len, scores)) < MIN_SEEDS:
        return None
    low, high = _resample(scores, statistic).confidence_interval
    return Estimate(float(statistic([np.asarray(game, float) for game in scores])), float(low), float(high))


def _resample(scores: Scores, statistic: Statistic) -> Any:
    """Runs a stratified bootstrap, which resamples the seeds within each game."""
    games = [np.asarray(game, float) for game in scores]
    return stats.bootstrap(
        games, lambda *sample, axis: statistic(sample), n_resamples=RESAMPLES, method="percentile", rng=0
    )


def number(value: float) -> str:
    """Formats a number with at least three significant digits, since rewards can be of any size."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:#.3g}"
