"""Statistics for a handful of seeds on several games (Agarwal et al., arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

Scores = Sequence[Sequence[float]]  # for each game, one score for each seed

MIN_SEEDS = 3  # with two, resampling can only ever say "one, the other or their mean"
RESAMPLES = 5_000


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> Estimate | None:
    """The mean of the middle half of all runs. ``None`` when a game has too few seeds."""
    return _bootstrap(scores, lambda games: stats.trim_mean(np.concatenate(games, axis=-1), 0.25, axis=-1))


def probability_of_improvement(first: Scores, second: Scores) -> Estimate | None:
    """How likely a run of ``first`` is to beat one of ``second`` on a random game. A tie counts half."""

    def probability(games: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(games[: len(first)], games[len(first) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
        return (1 + np.mean(signs, axis=0)) / 2

    return _bootstrap([*first, *second], probability)


def _bootstrap(scores: Scores, statistic: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Estimate | None:
    """Stratified: seeds are resampled within each game."""
    if not scores or min(map(len, scores)) < MIN_SEEDS:
        return None
    games = [np.asarray(game, float) for game in scores]
    low, high = stats.bootstrap(
        games, lambda *sample, axis: statistic(sample), n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return Estimate(float(statistic(games)), float(low), float(high))
