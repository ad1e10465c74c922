"""The offset and the unit by which rewards are normalised under ``value_range="auto"``."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch as th

KEPT = 4  # sizes are capped at the KEPT-th largest so far, so that one freak reward can't set the unit
_LARGEST_REWARD = 100  # in units; the unit is raised so that a rare prize among tiny costs fits the histogram


@dataclass
class RewardScale:
    """The unit is the mean size of the non-zero rewards, with the ``KEPT`` largest capped at the smallest of them.

    If all rewards lie close together and far from zero, that unit would hide their differences. The reward nearest to
    zero is then subtracted as an offset, and the unit is their range. An offset keeps the optimal policy only if no
    action can change an episode's length. So it is used only while all episodes have terminated after the same number
    of steps, or none has terminated.
    """

    count: int = 0
    largest: list[float] = field(default_factory=list)  # up to ``KEPT`` sizes, smallest first
    rest: float = 0.0  # the sum of the sizes that aren't in ``largest``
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
        """The state as tensors, for saving in an agent's file."""
        return {name: th.tensor(value, dtype=th.float64) for name, value in asdict(self).items()}

    def load_tensors(self, tensors: dict[str, th.Tensor]) -> None:
        for name in tensors.keys() & vars(self).keys():
            setattr(self, name, type(getattr(self, name))(tensors[name].tolist()))

    def start(self, n_envs: int) -> None:
        """Resets the episode lengths, for when all environments start new episodes."""
        self.ages = [0] * n_envs

    def observe(self, rewards: np.ndarray) -> None:
        finite = rewards[np.isfinite(rewards)].astype(float).tolist()
        sizes = [abs(reward) for reward in finite if reward]
        ranked = sorted(self.largest + sizes)
        self.count, self.largest, self.rest = self.count + len(sizes), ranked[-KEPT:], self.rest + sum(ranked[:-KEPT])
        self.extremes = sorted(self.extremes + finite)
        del self.extremes[KEPT:-KEPT]

    def observe_ends(self, dones: np.ndarray, terminated: np.ndarray) -> None:
        """Tracks episode lengths, given which episodes a step has ended, and which of those weren't truncated."""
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
