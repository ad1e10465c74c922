"""Limits on a network's size, far above any real one. Each part is checked against them before it is built."""

from collections.abc import Sequence
from itertools import pairwise

from sb3_dtqn.checks import check_limit, check_memory

MAX_WEIGHTS = 1_000_000_000  # in one part; the paper's whole networks have 39 million
MAX_DEPTH = 1_024
MAX_BINS = 65_536
WEIGHT_BYTES = 8  # float32, in a network and its target; training takes more


def check_weights(settings: str, weights: int) -> None:
    """:param settings: the settings that ask for this many weights, for the error, such as ``"dense=[256]"``"""
    check_limit(f"The number of weights for {settings}", weights, MAX_WEIGHTS, WEIGHT_BYTES * weights)
    check_memory(settings, WEIGHT_BYTES * weights)


def dense_weights(widths: Sequence[int]) -> int:
    return sum(int(inputs) * int(outputs) for inputs, outputs in pairwise(widths))
