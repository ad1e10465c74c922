"""Drawing slots in proportion to their priority (Schaul et al., arXiv 1511.05952)."""

from math import isqrt
from typing import Any

import numpy as np


class Priorities:
    """A two-level sum table: a draw picks a block, then a slot in it.

    In NumPy two wide levels are faster than a binary tree's twenty, and sums are recomputed so they can't drift.
    """

    def __init__(self, size: int) -> None:
        self.block = isqrt(size - 1) + 1
        self.values = np.zeros((self.block, self.block), np.float32)
        self.sums = np.zeros(self.block)
        self.largest = 1.0

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the blocks that no step has reached."""
        return {**vars(self), "values": self.values[: np.flatnonzero(self.sums).max(initial=0) + 1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, values=np.zeros((state["block"], state["block"]), np.float32))
        self.values[: len(state["values"])] = state["values"]

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        self.values.reshape(-1)[slots] = values
        blocks = np.unique(slots // self.block)
        self.sums[blocks] = self.values[blocks].sum(axis=1, dtype=np.float64)
        self.largest = max(self.largest, float(np.max(values)))

    def draw(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws ``n`` slots, and returns them with the probability that each had of being drawn."""
        totals = self.sums.cumsum()
        blocks = np.searchsorted(totals, np.random.random(n) * totals[-1], side="right")
        hit, rows = np.unique(blocks, return_inverse=True)  # while the buffer is small, many draws share a block
        within = self.values[hit].cumsum(axis=1, dtype=np.float64)[rows]
        places = (within <= np.random.random((n, 1)) * within[:, -1:]).sum(axis=1)
        return blocks * self.block + places, self.values[blocks, places] / totals[-1]
