"""The zero and the unit from which rewards are counted under ``value_range="auto"``."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch as th

KEPT = 4  # a size must be reached this often before it counts in full, so that a freak reward sets no unit
_LARGEST_REWARD = 100  # units, so that a rare prize among tiny costs fits the histogram


@dataclass
class RewardScale:
    """The unit is the mean size of the rewards that weren't zero, with the very largest counted as the next in size.

    Where all rewards lie close together and far from zero, that would hide their differences. They are then counted
    from the one nearest to zero, in units of their range. That keeps the best policy only if no action can change how
    long an episode lasts, so it is done only while all episodes have terminated at the same step, or none has.
    """

    count: int = 0
    largest: list[float] = field(default_factory=list)  # up to ``KEPT`` sizes, smallest first
    rest: float = 0.0  # the sum of all the others
    extremes: list[float] = field(default_factory=list)  # the ``KEPT`` lowest rewards, and then the ``KEPT`` highest
    lengths_differ: bool = False
    shortest_terminated: int = 0  # the length of the shortest episode that has terminated, or 0 before one has
    longest: int = 0  # the length of the longest episode, finished or not
    ages: list[int] = field(default_factory=list)  # the length so far of each environment's episode

    def get_state(self) -> dict[str, Any]:
        return {"reward_sizes": asdict(self)}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state["reward_sizes"])

    def as_tensors(self) -> dict[str, th.Tensor]:
        """For an agent's file."""
        return {name: th.tensor(value, dtype=th.float64) for name, value in asdict(self).items()}

    def load_tensors(self, tensors: dict[str, th.Tensor]) -> None:
        for name in tensors.keys() & vars(self).keys():
            setattr(self, name, type(getattr(self, name))(tensors[name].tolist()))

    def start(self, n_envs: int) -> None:
        """For fresh episodes in all environments."""
        self.ages = [0] * n_envs

    def observe(self, rewards: np.ndarray) -> None:
        finite = rewards[np.isfinite(rewards)].astype(float).tolist()
        sizes = [abs(reward) for reward in finite if reward]
        ranked = sorted(self.largest + sizes)
        self.count, self.largest, self.rest = self.count + len(sizes), ranked[-KEPT:], self.rest + sum(ranked[:-KEPT])
        self.extremes = sorted(self.extremes + finite)
        del self.extremes[KEPT:-KEPT]

    def observe_ends(self, dones: np.ndarray, terminated: np.ndarray) -> None:
        """Takes which environments' episodes one step has ended, and which of those weren't merely cut."""
        if self.lengths_differ:
            return
        ages = np.array(self.ages) + 1
        if terminated.any():
            self.shortest_terminated = int(ages[terminated].min(initial=self.shortest_terminated or ages.max()))
        self.longest = max(self.longest, int(ages.max()))
        self.lengths_differ = 0 < self.shortest_terminated < self.longest
        self.ages = np.where(dones, 0, ages).tolist()

    @property
    def offset(self) -> float:
        if self.lengths_differ or len(self.extremes) < 2 * KEPT:
            return 0.0
        low, high = self.extremes[KEPT - 1 : KEPT + 1]
        nearest = min(max(0.0, low), high)
        return nearest if 0 < high - low < abs(nearest) else 0.0

    @property
    def unit(self) -> float:
        if self.offset:
            return self.extremes[KEPT] - self.extremes[KEPT - 1]
        if not self.count:
            return 1.0
        cap = self.largest[0]
        return max((self.rest + cap * len(self.largest)) / self.count, cap / _LARGEST_REWARD)
