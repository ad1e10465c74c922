"""Mean Atari scores from the literature. They are in published.csv, whose columns ``SOURCES`` describes."""

import csv
import re
from functools import cache
from pathlib import Path

SOURCES = {  # a column's player, and where its figures come from
    "paper_dcqn": ("the paper's DCQN", "Stigall, arXiv 2410.10660; 10,000 episodes, 1 seed"),
    "paper_dtqn": ("the paper's DTQN", "Stigall, arXiv 2410.10660; 10,000 episodes, 1 seed"),
    "sb3_dqn": ("SB3's DQN", "DLR-RM/rl-baselines3-zoo, benchmark.md; 10 M steps"),
    "dopamine_dqn": ("Dopamine's DQN", "google/dopamine, baselines/atari/data; 1 M steps, sticky actions"),
    "random": ("random", "google-deepmind/dqn_zoo, atari_data.py"),
    "human": ("human", "google-deepmind/dqn_zoo, atari_data.py"),
}


def game_name(env_id: str) -> str:
    """``Pong`` for ``PongNoFrameskip-v4`` and ``ALE/Pong-v5`` alike."""
    return re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)


@cache
def published(env_id: str) -> dict[str, float]:
    """The known scores on that game, by column; none for an environment that isn't one of the 57."""
    game = game_name(env_id)
    with open(Path(__file__).with_suffix(".csv"), newline="") as file:
        row = next((row for row in csv.DictReader(file) if row["game"] == game), {})
    return {column: float(row[column]) for column in SOURCES if row.get(column)}


def human_normalised(env_id: str, score: float) -> float:
    """Rescales a score so that random play is 0 and a human is 1."""
    known = published(env_id)
    return (score - known["random"]) / (known["human"] - known["random"])
