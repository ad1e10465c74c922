"""The unit in which values are counted under ``value_range="auto"``."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

KEPT = 4  # a size must be reached this often before it counts in full, so that a freak reward sets no unit
_LARGEST_REWARD = 100  # units, so that a rare prize among tiny costs fits the histogram


@dataclass
class RewardScale:
    """The mean size of the rewards that weren't zero, with the very largest counted as the next in size."""

    count: int = 0
    largest: list[float] = field(default_factory=list)  # up to ``KEPT`` sizes, smallest first
    rest: float = 0.0  # the sum of all the others

    def observe(self, rewards: np.ndarray) -> None:
        sizes = np.abs(rewards[np.isfinite(rewards) & (rewards != 0)], dtype=float).tolist()
        ranked = sorted(self.largest + sizes)
        self.count, self.largest, self.rest = self.count + len(sizes), ranked[-KEPT:], self.rest + sum(ranked[:-KEPT])

    def get_state(self) -> dict[str, Any]:
        return {"reward_sizes": asdict(self)}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state["reward_sizes"])

    @property
    def unit(self) -> float:
        if not self.count:
            return 1.0
        cap = self.largest[0]
        return max((self.rest + cap * len(self.largest)) / self.count, cap / _LARGEST_REWARD)
