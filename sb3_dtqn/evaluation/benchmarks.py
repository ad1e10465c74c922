"""The field's two small Atari benchmarks: their games, their scores, and what others reached (benchmarks.csv)."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_dtqn.evaluation.statistics import Statistic, balanced_iqm

# Aitchison et al., arXiv 2210.02019
ATARI_5_WEIGHTS = dict(BattleZone=0.38198, DoubleDunk=0.06791, NameThisGame=0.31080, Phoenix=0.12413, Qbert=0.08049)


class Benchmark(NamedTuple):
    name: str
    title: str
    games: list[str]
    measures: dict[str, Statistic]  # of human-normalised scores, in the order of ``games``; the main one first
    explanation: str
    protocol: dict[str, float]  # of the published results
    protocol_source: str

    def published(self) -> list[dict[str, Any]]:
        """Returns a row for each published method.

        A row has ``player`` and ``source`` and, where known, the method's measures and its ``hours`` on its
        ``hardware``.
        """
        with open(Path(__file__).with_suffix(".csv"), newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.pop("benchmark") == self.name]
        return [
            {key: float(text) if key in self.measures else text for key, text in row.items() if text} for row in rows
        ]


def _game_means(games: Sequence[Any]) -> np.ndarray:
    """Averages over the seeds: (..., seeds) for each game -> (..., games)."""
    return np.stack([np.mean(game, axis=-1) for game in games], axis=-1)


def atari_5_score(games: Sequence[Any]) -> np.ndarray:
    """The Atari-5 score in percent, from each game's human-normalised scores, in the order of ``ATARI_5_WEIGHTS``."""
    percent = 100 * _game_means(games).clip(min=0)
    return 10 ** (np.log10(1 + percent) @ list(ATARI_5_WEIGHTS.values())) - 1


ATARI_5 = Benchmark(
    name="atari5",
    title="Atari-5",
    games=list(ATARI_5_WEIGHTS),
    measures={"score": atari_5_score},
    explanation="From five games, this score estimates the median human-normalised score over all 57, in percent "
    "(Aitchison et al., arXiv 2210.02019).",
    protocol=dict(sticky=0, steps=50_000_000, n_envs=1, max_steps=27_000),
    protocol_source="Rainbow's, from google-deepmind/dqn_zoo, rainbow/run_atari.py and gym_atari.py",
)
ATARI_100K = Benchmark(
    name="atari100k",
    title="Atari-100k",
    games="Alien Amidar Assault Asterix BankHeist BattleZone Boxing Breakout ChopperCommand CrazyClimber "  # noqa: SIM905
    "DemonAttack Freeway Frostbite Gopher Hero Jamesbond Kangaroo Krull KungFuMaster MsPacman Pong PrivateEye Qbert "
    "RoadRunner Seaquest UpNDown".split(),
    measures={
        "iqm": balanced_iqm,
        "median": lambda games: np.median(_game_means(games), axis=-1),
        "mean": lambda games: np.mean(_game_means(games), axis=-1),
    },
    explanation="Human-normalised scores on the 26 games, where 0 is random play and 1 a human. The IQM is over all "
    "runs, and has the interval. The median and the mean are over the games' means.",
    protocol=dict(sticky=0, steps=100_000, n_envs=1, games=100, epsilon=0.001, max_steps=27_000),
    protocol_source="BBF's, from google-research/google-research, bigger_better_faster/bbf/configs/BBF.gin",
)
BENCHMARKS = (ATARI_5, ATARI_100K)
